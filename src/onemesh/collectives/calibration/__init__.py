"""Measured times, the fits to them, and the file that keeps the result. Start with `file.py`."""
