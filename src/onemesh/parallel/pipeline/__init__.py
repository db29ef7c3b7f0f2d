"""Pipeline parallelism: `stages.py` assigns layers to stages, and `schedule.py` runs micro-batches of `batches.py`."""
