"""Where each of a model's parameters goes. A plan is made from shapes alone, and starts no worker."""

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from onemesh.layout.batches import DATA_KINDS, axes_named
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh, count_along
from onemesh.layout.placements import Partial, Placement, Replicate, Shard
from onemesh.parallel.expert import mixtures
from onemesh.parallel.expert.lists import meshes_for
from onemesh.parallel.pipeline.stages import staged
from onemesh.parallel.structure import parts_of
from onemesh.parallel.tensor.plan import Cut, cuts_of

KINDS = ("dp", "fsdp", "tp", "cp", "ep", "pp")
Choices = Mapping[str, Sequence[Placement]]


@dataclass(frozen=True)
class Home:
    """Where a parameter is: its pipeline stage, the layout that it is stored in, and the one that ops get."""

    stage: int
    stored: Layout
    used: Layout
    kept: bool  # whether it stays in `used` between updates


@dataclass(frozen=True)
class Plan:
    mesh: DeviceMesh
    stages: Sequence[DeviceMesh]
    part_stages: Mapping[str, int]  # by the name of each part
    homes: Mapping[str, Home]  # by every name of each parameter
    experts: Mapping[str, DeviceMesh]  # by the name of each module that is one of a list of experts
    mixtures: Mapping[str, int]  # by the name of each module that holds such a list: its length

    def __str__(self) -> str:
        rows = [["parameter", "shape", *["stage"] * (len(self.stages) > 1), "placements", "largest piece"]]
        for name, home in self.homes.items():
            layout = home.used if home.kept else home.stored
            stage = [str(home.stage)] * (len(self.stages) > 1)
            placements = ", ".join(map(str, layout.placements))
            if layout.mesh not in self.stages:
                placements += f" on workers {list(layout.mesh.workers)}"
            rows.append([name, str(layout.shape), *stage, placements, str(layout.largest_shape)])
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows)
        return "\n".join([f"plan for {self.mesh.label()}", *lines])

    __repr__ = __str__


def make_plan(model: nn.Module, mesh: DeviceMesh, placements: Choices | None) -> Plan:
    names = mesh.mesh_dim_names or ()
    if not placements and (not names or set(names) - set(KINDS)):
        raise ValueError(
            f"parallelize cannot tell what {mesh.label()} is for: name each dimension one of {', '.join(KINDS)}, "
            "with mesh_dim_names."
        )
    stages = mesh.unbind("pp") if "pp" in names else [mesh]
    part_stages = staged(list(parts_of(model)), len(stages))
    return _plan(model, mesh, stages, part_stages, _chosen(model, mesh, placements or {}), {})


def extended(plan: Plan, model: nn.Module, settled: Mapping[int, Home]) -> Plan:
    """For a model that has changed. The parameters in `settled`, by `id`, stay; a new one joins its neighbours."""
    part_stages, stage = {}, 0
    for part in parts_of(model):
        stages = [settled[id(p)].stage for _, p in part.parameters() if id(p) in settled]
        stage = part_stages[part.name] = stages[-1] if stages else plan.part_stages.get(part.name, stage)
    return _plan(model, plan.mesh, plan.stages, part_stages, {}, settled)


def _plan(
    model: nn.Module,
    mesh: DeviceMesh,
    stages: Sequence[DeviceMesh],
    part_stages: Mapping[str, int],
    chosen: Mapping[int, list[Placement]],
    settled: Mapping[int, Home],
) -> Plan:
    tp = axes_named(stages[0], "tp")
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise ValueError(f"{name} has no shape yet: run the model once before parallelize.")
    cuts = cuts_of(model, count_along(stages[0], tp)) if tp else {}
    stacked: set[int] = set()
    for experts in mixtures.stacked_experts(model):
        stacked.update(map(id, (*experts.matrices, *experts.vectors)))
        cuts |= mixtures.cuts_of(experts, count_along(stages[0], tp)) if tp else {}
    listed = mixtures.listed_experts(model) if axes_named(stages[0], "ep") else []
    places = {
        id(parameter): (place, len(experts))
        for _, experts in listed
        for place, expert in enumerate(experts)
        for parameter in expert.parameters()
    }
    by_id = dict(settled)
    for part in sorted(parts_of(model), key=lambda part: not part.whole):
        parameters, stage = [parameter for _, parameter in part.parameters()], part_stages[part.name]
        # A layer whose weight is tied to an earlier one's runs where that weight is, so its bias goes there too.
        if part.whole and parameters and (tied := by_id.get(id(max(parameters, key=torch.numel)))):
            stage = tied.stage
        for parameter in parameters:
            if (key := id(parameter)) not in by_id:
                shape, own = tuple(parameter.shape), stages[stage]
                if key in places:
                    own = meshes_for(own, places[key][1])[places[key][0]]
                by_id[key] = _home(shape, stage, own, cuts.get(key), key in stacked, chosen.get(key))
    homes = {name: by_id[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    names = {module: name for name, module in model.named_modules()}
    meshes = {names[x]: by_id[id(next(x.parameters()))].stored.mesh for _, experts in listed for x in experts}
    return Plan(mesh, stages, part_stages, homes, meshes, {names[x]: len(experts) for x, experts in listed})


def _chosen(model: nn.Module, mesh: DeviceMesh, placements: Choices) -> dict[int, list[Placement]]:
    """The user's placements by parameter `id`, without the entry for `pp`. A later pattern wins."""
    if not isinstance(placements, Mapping):
        raise TypeError(
            f"placements must map patterns of parameter names to placements, not be {placements!r}."
        )
    parameters = dict(model.named_parameters(remove_duplicate=False))
    chosen = {}
    for pattern, choice in placements.items():
        if not (matches := [name for name in parameters if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"{pattern!r} matches no parameter. The first names are {list(parameters)[:4]}.")
        for name in matches:
            try:
                Layout.of(mesh, parameters[name].shape, choice)
            except (TypeError, ValueError) as error:
                raise type(error)(f"For {name}: {error}") from None
            by_kind = list(zip(mesh.mesh_dim_names or [""] * mesh.ndim, choice))
            if any(isinstance(p, Partial) or (kind == "pp" and p != Replicate()) for kind, p in by_kind):
                raise ValueError(
                    f"For {name}: a parameter cannot be Partial, and takes Replicate() along pp."
                )
            chosen[id(parameters[name])] = [p for kind, p in by_kind if kind != "pp"] or [Replicate()]
    return chosen


def _home(
    shape: tuple[int, ...],
    stage: int,
    mesh: DeviceMesh,
    cut: Cut | None,
    is_stacked: bool,
    chosen: list[Placement] | None,
) -> Home:
    used = Layout.replicated(mesh, shape)
    if cut is not None:
        used = used.with_split(cut.dim, Split(axes_named(mesh, "tp"), cut.parts))
    data, kept = axes_named(mesh, *DATA_KINDS), not axes_named(mesh, "fsdp")
    if is_stacked and (ep := axes_named(mesh, "ep")):
        used = used.with_split(0, used.splits[0].over(mesh, ep))
        data = tuple(axis for axis in data if axis not in ep)
    stored = None
    if chosen is not None:
        asked = Layout.of(mesh, shape, [Replicate() if axis in data else p for axis, p in enumerate(chosen)])
        # The automatic split may be the same but for keeping fused projections' heads together.
        if (used.placements, used.local_shapes) != (asked.placements, asked.local_shapes):
            used = asked
        kept = not any(isinstance(chosen[axis], Shard) for axis in data)
        if not kept:
            wanted = Layout.of(mesh, shape, chosen).splits
            splits = [split.over(mesh, other.axes) for split, other in zip(used.splits, wanted)]
            stored = used.with_splits(splits)
    return Home(stage, stored or _sharded(used, data), used, kept)


def _sharded(layout: Layout, axes: tuple[int, ...]) -> Layout:
    """Split further over `axes`, along the first dimension that is long enough: its pieces need no repacking."""
    if not axes or not layout.shape:
        return layout
    piece, least = layout.largest_shape, 4 * count_along(layout.mesh, axes)
    dim = next((dim for dim, size in enumerate(piece) if size >= least), piece.index(max(piece)))
    split = layout.splits[dim]
    return layout.with_split(dim, split.over(layout.mesh, tuple(sorted((*split.axes, *axes)))))
