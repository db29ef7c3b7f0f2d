"""Collectives and transfers between processes, over shared memory, TCP or NCCL. Start with `communicator.py`."""
