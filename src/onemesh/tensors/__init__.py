"""The tensor that users hold, and the way from an op on it to a command.

Start with `tensor.py` and `storage.py` for what a tensor is, and with `dispatch.py` for what an op does.
"""
