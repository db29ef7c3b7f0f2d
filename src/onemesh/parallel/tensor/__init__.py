"""Tensor parallelism, found from a model's structure. Start with `plan.py`."""
