"""What a model is called with. A stock runtime's process needs this too, and imports none of our models."""

from typing import Any

Inputs = dict[str, Any]
"""NumPy arrays: `input_ids` `[1, tokens]`, and a vision model's other inputs, of which some are lists."""
