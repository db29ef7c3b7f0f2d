"""Ops that slide a window over an image. They build on `ops/windows.py`; start with `convolution.py`."""
