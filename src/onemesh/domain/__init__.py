"""Grids, sparse matrices, partitioners, particles and tasks: the user's side."""
