"""Start workers on this host, under Ray, or wherever the user does. `launcher.py` is their interface."""
