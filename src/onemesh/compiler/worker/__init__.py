"""Runs compiled graphs: moves as they are, and the stretches between them fused where that pays."""
