"""Rules for elementwise ops, and for ops that decompose or need a value. Start with `pointwise.py`."""
