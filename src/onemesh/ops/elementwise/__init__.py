"""Ops that treat each element alone, one tensor at a time or in lists. Start with `pointwise.py`."""
