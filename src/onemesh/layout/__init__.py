"""Meshes, placements, boxes and move planning."""
