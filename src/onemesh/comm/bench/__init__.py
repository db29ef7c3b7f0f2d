"""Times collectives on real ranks, for `onemesh bench` and `onemesh calibrate`. Start with `sweeps.py`."""
