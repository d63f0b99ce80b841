"""A range of a model's layers, as a model of its own."""
