"""Grids: stencils, their decomposition, and reductions that are read late."""
