"""Changes of basis for `--effort high`: `links` finds where a model allows one, and `learn` chooses it.

`ranges` has the arithmetic, and `choose` joins them. `transforms/basis.py` applies and stores the result.
"""
