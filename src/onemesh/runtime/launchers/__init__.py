"""Starts workers on this host, under Ray, or wherever the user does. Start with the interface, `launcher.py`."""
