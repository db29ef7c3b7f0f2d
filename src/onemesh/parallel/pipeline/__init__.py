"""Pipeline parallelism: `stages.py` assigns the layers to stages, and `schedule.py` runs the micro-batches."""
