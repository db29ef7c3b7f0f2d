"""Tensors whose rows lie where a partition puts them, for sparse matrices and particles. Start with `tensor.py`."""
