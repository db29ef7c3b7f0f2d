"""Pipeline parallelism: `stages.py` assigns layers to stages, and `schedule.py` runs the micro-batches."""
