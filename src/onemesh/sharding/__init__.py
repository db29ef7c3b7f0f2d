"""How an op may be split, worked out with no process and no pool.

Start with `calls.py`, which is what a rule sees and answers, and then `factors.py`, the solver.
"""
