"""`om.Recovery`: `recovery.py` decides, `snapshots.py` keeps the tensors, and `objects.py` keeps the rest."""
