"""Ops that move elements without computing on them. Start with `views.py`."""
