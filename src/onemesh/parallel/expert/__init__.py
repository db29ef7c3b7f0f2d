"""Expert parallelism: `mixtures.py` finds the experts, and `lists.py` runs those that are modules of their own."""
