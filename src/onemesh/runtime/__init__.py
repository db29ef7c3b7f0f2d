"""Processes and what passes between them: the controller's pool, its launchers, and the worker's loop.

Nothing here knows of ops. Start with `protocol/commands.py`, then `controller/stream.py` and `worker/loop.py`.
"""
