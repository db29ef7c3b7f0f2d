"""Predicts a training step's time and memory on a cluster, with no workers, and chooses a mesh.

Start with `search.py`. A `dry_run` of a `shortened` model gives commands, `counting` turns them into a `trace`, and
`estimate` stretches that over the real layers, replicas and stages, at the speeds of `cards` and `links`.
"""
