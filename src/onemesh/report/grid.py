"""The report's grid section: each way to split a grid among the workers, with its halos and scaling curves."""

from dataclasses import asdict

import numpy as np

from onemesh.collectives.cost.network import Costs
from onemesh.collectives.schedules.group import Group
from onemesh.science.stencil.decomposition.choice import Decomposition, arrange
from onemesh.science.stencil.decomposition.scaling import EFFICIENT, Cluster, Problem, study


def grid_section(problem: Problem, group: Group, costs: Costs | None) -> dict[str, object]:
    """Where hosts differ, each runs as many workers as the smallest."""
    devices = int(np.diff(group.levels[0].starts).min())
    cluster, workers = Cluster(group.topology, devices, costs), group.hosts * devices
    paths = [(*group.topology.path(host), host) for host in cluster.hosts(workers)]
    racks = [path[:-1] for path in paths]
    coloured, units = ("rack", racks) if len(set(racks)) > 1 else ("host", paths)
    numbers = {unit: number for number, unit in enumerate(dict.fromkeys(units))}
    colours = np.array([numbers[unit] for unit in units])
    result = asdict(study(problem, workers, cluster))
    halos = (problem.halo,) * len(problem.shape)
    for step in result["decompositions"]:
        cut = Decomposition(problem.shape, step["counts"], halos, problem.periodic)
        step["piece"] = cut.piece
        step["colours"] = colours[arrange(cut, paths)].ravel().tolist()
    return {**result, "coloured": coloured, "efficient": EFFICIENT}
