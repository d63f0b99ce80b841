"""Measure what quantizing a model's KV cache costs, and choose a setting for a budget."""
