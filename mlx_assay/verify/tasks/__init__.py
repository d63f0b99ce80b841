"""Verify an embedding model, a reranker or Whisper: their probes, their stock runs and their own checks."""
