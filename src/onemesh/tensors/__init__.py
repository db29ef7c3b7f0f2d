"""The tensor subclass: dispatch, rules, views and random numbers."""

from onemesh.tensors import entry  # noqa: F401 - it gives the class its `__torch_dispatch__`
