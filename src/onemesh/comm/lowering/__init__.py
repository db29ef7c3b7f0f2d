"""From a schedule to one rank's sends, receives and sums. Start with `planner.py`."""
