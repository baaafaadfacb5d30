"""The Lightning strategies, and what those for XLA and for PyTorch's own devices share."""
