"""Ops that read or write elements by index or by mask. Start with `by_index.py`; `lookup.py` has its kernels."""
