"""Describes a cluster's switches, hosts and devices, from files or by detection. Start with `model.py`."""
