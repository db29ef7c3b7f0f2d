"""Runs schedules and transfers over shared memory, TCP or NCCL."""
