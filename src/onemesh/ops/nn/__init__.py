"""Layers and losses. `layers.py` has the simplest."""
