"""`om.save`, `om.load` and `om.export`: checkpoints that any mesh can read. Start with `saving.py` and `loading.py`."""
