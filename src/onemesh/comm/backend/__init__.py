"""The torch.distributed backend "onemesh". Start with `process_group.py`."""
