"""Recipes: convert, verify and publish several variants of one model from a TOML file."""
