"""Ops that pick or place elements by index or by mask. Start with `by_index.py`."""
