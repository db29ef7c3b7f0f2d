"""`om.parallelize`: data, tensor and pipeline parallelism for unchanged models. Start with `parallelize.py`."""
