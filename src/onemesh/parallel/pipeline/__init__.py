"""Pipeline parallelism: `stages.py` deals out the layers, and `schedule.py` runs the micro-batches."""
