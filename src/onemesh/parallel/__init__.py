"""Parallelism for unchanged models."""
