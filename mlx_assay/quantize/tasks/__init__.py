"""Calibration and budgets for embedding models, rerankers and Whisper."""
