"""Splits graphs, meshes and points into balanced parts, without workers or torch. Start with `result.py`."""

from onemesh.science.partition.geometric import hilbert, rcb
from onemesh.science.partition.metis import graph
from onemesh.science.partition.rebalancing import rebalance
from onemesh.science.partition.result import Partition

__all__ = ["Partition", "graph", "hilbert", "rcb", "rebalance"]
