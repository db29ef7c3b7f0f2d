"""Runs compiled graphs on a worker, and fuses the stretches of steps between moves. Start with `running.py`."""
