"""Which part of a tensor each worker holds, and the moves between layouts; no torch. Start with `layout.py`."""
