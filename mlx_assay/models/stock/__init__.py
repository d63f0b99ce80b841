"""One file for each stock family that needs a fix, named for its `model_type`. See `models/fixes.py`."""
