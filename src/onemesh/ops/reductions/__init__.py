"""Reductions, scans and sorting. Start with `reductions.py`."""
