"""Prompts to replies, as token ids: one on a plain cache, or many at once on pages."""
