"""Collectives as data, and their verifier. Start with `schedule.py`, and then `reductions.py`."""
