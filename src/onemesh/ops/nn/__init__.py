"""Rules for neural network layers, attention and losses. Start with `layers.py`, which has the simplest."""
