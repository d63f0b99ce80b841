"""Embedding models and rerankers: their MLX networks, their PyTorch reference, and their Family."""
