"""A worker's side of a stencil: halo exchanges, and the engines that compute. Start with `loop.py`."""
