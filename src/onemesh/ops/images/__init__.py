"""Rules for ops that slide a window over an image, built on `ops/windows.py`. Start with `convolution.py`."""
