"""Every use of torch's private API, so that a new torch has one place to break. Start with `internals.py`."""
