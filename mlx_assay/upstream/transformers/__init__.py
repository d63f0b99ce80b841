"""Where we depend on transformers' internals."""
