"""The Tensor subclass: dispatch, rules, views and random numbers."""
