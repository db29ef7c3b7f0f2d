"""Splits graphs, meshes and points into balanced parts. Needs neither workers nor torch."""

from onemesh.domain.partition.geometric import hilbert, rcb
from onemesh.domain.partition.metis import graph
from onemesh.domain.partition.rebalancing import rebalance
from onemesh.domain.partition.result import Partition

__all__ = ["Partition", "graph", "hilbert", "rcb", "rebalance"]
