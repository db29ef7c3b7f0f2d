"""`om.map_tasks`. Start with `map_tasks.py`, the controller's side; workers run `stealing.py`."""
