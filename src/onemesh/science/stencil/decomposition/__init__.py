"""How to cut a grid among workers, and what its halos then cost. Needs no torch. Start with `choice.py`."""
