"""Turns pointwise Python functions into C and CUDA kernels. Start with `program.py`, then `tracing.py`."""
