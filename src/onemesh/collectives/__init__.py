"""Collective algorithms as data, with their cost model, and no torch. Start with `schedules/`, then `choice.py`."""
