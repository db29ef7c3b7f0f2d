"""`om.Particles`. Start with `particles.py`, the controller's side; workers run `cloud.py` and `pairs.py`."""
