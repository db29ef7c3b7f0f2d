"""What moves the bytes: shared memory (`cpu.py`), with TCP between hosts (`multi_host.py`), or `nccl.py`."""
