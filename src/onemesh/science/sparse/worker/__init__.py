"""A worker's side of sparse products and solvers. Start with `block.py`, which exchanges the ghosts."""
