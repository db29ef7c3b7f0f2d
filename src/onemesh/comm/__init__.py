"""Runs schedules and transfers over shared memory, Gloo or NCCL."""
