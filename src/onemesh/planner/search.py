"""`om.plan`: prices meshes and micro-batch sizes from as few dry runs as can be."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from onemesh.collectives.calibration.file import Calibration, calibration_file, load_calibration
from onemesh.collectives.schedules.group import MAX_RANKS, locate
from onemesh.errors import InputError
from onemesh.layout.mesh import DeviceMesh
from onemesh.parallel.containers import with_tensors
from onemesh.planner.cards import Card, card_named
from onemesh.planner.counting import counted
from onemesh.planner.dry_run import Job, StandInPool, dry_run
from onemesh.planner.estimate import Estimate
from onemesh.planner.links import Links
from onemesh.planner.meshes import KINDS, MeshShape, divisors, shape_of, shapes
from onemesh.planner.prediction import Candidate, Prediction
from onemesh.planner.shortened import Shortened
from onemesh.planner.trace import Trace
from onemesh.topology.ordering import order_hosts
from onemesh.topology.readers import read_topology, topology_files
from onemesh.topology.units import format_duration, format_size, parse_rate

_File = str | os.PathLike[str]
# Once a size is so much slower than a smaller one, larger ones are not tried. Stages may be unevenly filled.
_HOPELESS_TP, _HOPELESS_PP = 1.1, 1.3
_MOST_TP = _MOST_CP = 16
_COMMAND_SECONDS = 40e-6  # of the controller, for an op outside `compile`


def plan(
    model: nn.Module,
    step: Callable[[Any, Any], torch.Tensor],
    batch: object,
    *,
    device: _File,
    devices_per_host: int,
    hosts: int = 1,
    mesh: Mapping[str, int] | None = None,
    microbatch: int | None = None,
    optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] = torch.optim.AdamW,
    network: str | None = None,
    topology: _File | Sequence[_File] | None = None,
    calibration: _File | None = None,
) -> Prediction:
    """Predict a training step's time and memory for each mesh of a cluster, with no workers. Print the result.

    `step(model, rows)` returns the mean loss of some rows of `batch`. It is given a copy of the model, which may be
    on the meta device. `optimizer(parameters)` makes the optimizer. The rest are the options of `onemesh plan`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"plan takes a torch.nn.Module, not {type(model).__name__}.")
    for name, function in (("step", step), ("optimizer", optimizer)):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if mesh is not None and not isinstance(mesh, Mapping):
        raise TypeError(f'mesh must map names to sizes, as {{"dp": 2, "tp": 4}} does, not be {mesh!r}.')
    for name, count in (("hosts", hosts), ("devices_per_host", devices_per_host), ("microbatch", microbatch)):
        if not (isinstance(count, int) and count > 0) and (name, count) != ("microbatch", None):
            raise ValueError(f"{name} must be an integer of at least 1, not {count!r}.")
    if hosts * devices_per_host > MAX_RANKS:
        raise ValueError(f"{hosts:,} hosts with their devices are past the limit of {MAX_RANKS:,} ranks.")
    tensors: list[torch.Tensor] = []
    with_tensors(batch, lambda x: tensors.append(x) or x)  # type: ignore[func-returns-value]
    if len(sizes := {len(x) for x in tensors if x.ndim}) != 1 or 0 in sizes:
        raise ValueError(f"batch needs tensors with one batch size that is not 0, but has {sorted(sizes)}.")
    cluster = read_topology(topology or topology_files())
    names = order_hosts(cluster.hosts, cluster)[:hosts] or [f"host{i + 1}" for i in range(hosts)]
    if len(names) < hosts:
        raise ValueError(f"hosts is {hosts}, but the topology has only {len(names)}.")
    group = locate([name for name in names for _ in range(devices_per_host)], cluster)
    fitted = load_calibration(path) if (path := calibration or calibration_file()) else Calibration()
    card = card_named(device, devices_per_host)
    links = Links(group, fitted, card, None if network is None else parse_rate(network))
    return Planner(model, Job(step, batch, sizes.pop(), optimizer), card, links).predict(mesh, microbatch)


class _Family(NamedTuple):
    """Candidates whose dry runs differ only in their rows."""

    ep: int
    replicas: int
    cp: int
    tp: int
    sharded: bool
    microbatches: int


class Planner:
    def __init__(self, model: nn.Module, job: Job, card: Card, links: Links, shortcuts: bool = True) -> None:
        """Without `shortcuts`, every layer and replica is run, at every size of micro-batch."""
        self._whole, self._job, self.card, self.links, self._shortcuts = model, job, card, links, shortcuts
        self._model, self._is_short = Shortened(model, shortcuts), shortcuts
        self._pool = StandInPool(links.prices)
        self._traces: dict[_Family, dict[int, Trace]] = {}  # by the micro-batch
        self._notes: dict[str, None] = {}

    def predict(self, sizes: Mapping[str, int] | None, microbatch: int | None) -> Prediction:
        if sizes is None:
            candidates = self._search(microbatch)
        else:
            shape = shape_of(sizes, self.links.devices, self._job.rows, microbatch)
            if shape.pp > max(self._model.most_stages, 1):
                raise InputError(f"pp is {shape.pp}, but the model has only {self._model.most_stages} layers")
            named = {name: sizes[name] for name in KINDS if name in sizes}
            candidates = [replace(found, mesh=named) for found in self._of_shape(shape, microbatch)]
        candidates.sort(key=_merit)
        best, notes, usable = candidates[0], list(self._notes), int(self.card.memory * self.card.usable)
        if best.fits and (seconds := best.commands * _COMMAND_SECONDS) > best.seconds:
            notes.append(
                f"The controller's time is left out. Its {best.commands:,} commands a step would take it about "
                f"{format_duration(seconds)}, unless the step is given to om.compile."
            )
        advice = [] if best.fits else list(_advice(best, usable, self.links.devices, sizes is None))
        return Prediction(candidates, self.card.name, self.card.device_type, usable, notes, advice)

    def _search(self, microbatch: int | None) -> list[Candidate]:
        """`tp` stays within a host. `ep` and then `cp` are tried beside the best `tp`, until they stop paying."""
        devices, per_host = self.links.devices, self.links.per_host
        rows, rest = divmod(self._job.rows, microbatch or 1)
        if rest:
            raise InputError(
                f"the batch's {self._job.rows:,} rows cannot be cut evenly into micro-batches of {microbatch:,}"
            )

        def tried(tp: int, cp: int = 1, ep: int = 1, layers: int | None = None) -> list[Candidate]:
            every = shapes(devices, tp, cp, ep, layers or self._model.most_stages, rows)
            by_stages = (
                (new for shape in same if shape not in seen for new in self._of_shape(shape, microbatch))
                for _, same in itertools.groupby(every, lambda shape: shape.pp)
            )
            new = _until_slower(by_stages, _HOPELESS_PP)
            seen.update(shape_of(candidate.mesh, devices, self._job.rows, None) for candidate in new)
            return new

        seen: set[MeshShape] = set()
        within = [tp for tp in divisors(devices) if per_host % tp == 0 and tp <= _MOST_TP]
        # The most workers that share the experts evenly, and no more than there are rows.
        eps = [ep for ep in divisors(math.gcd(self._model.experts, devices, rows)) if ep > 1][::-1]
        widest = {tp: math.gcd(eps[0], devices // tp) if eps else 1 for tp in within}
        found = _until_slower((tried(tp, ep=widest[tp]) for tp in within), _HOPELESS_TP)
        if rows < devices:
            least = {
                tp: next(cp for cp in divisors(devices // tp) if tp * cp * rows >= devices) for tp in within
            }
            for tp, cp in [(tp, cp) for tp, cp in least.items() if 1 < cp <= _MOST_CP][-2:]:
                found += tried(tp, cp, math.gcd(widest[tp], devices // (tp * cp)), layers=1)
        if not found:
            raise InputError(f"a batch of {self._job.rows} rows is too small for {devices:,} devices")
        best = min(found, key=_merit)
        tp, ep = (best.mesh.get(name, 1) for name in ("tp", "ep"))
        narrower = (tried(tp, best.mesh.get("cp", 1), fewer) for fewer in divisors(ep)[-2::-1])
        found = _until_slower(itertools.chain([found], narrower), 1)
        longer = [cp for cp in divisors(devices // tp) if 1 < cp <= _MOST_CP]
        if not best.fits:
            tp = within[-1]
            longer = [cp for cp in divisors(devices // tp) if 1 < cp <= _MOST_CP][-1:]
        layers = best.mesh.get("pp", 1) if best.fits else None
        split = (tried(tp, cp, math.gcd(ep, devices // (tp * cp)), layers) for cp in longer)
        return _until_slower(itertools.chain([found], split), 1)

    def _of_shape(self, shape: MeshShape, microbatch: int | None) -> Iterator[Candidate]:
        """Larger micro-batches need more memory, and past the best they only widen a pipeline's bubble."""
        best = math.inf
        for rows in [microbatch] if microbatch else divisors(self._job.rows // shape.shares):
            yield (found := self.price(shape, self._job.rows, rows))
            if not found.fits or (shape.pp > 1 and found.seconds > best):
                return
            best = min(best, found.seconds)

    def price(self, shape: MeshShape, batch: int, microbatch: int) -> Candidate:
        microbatches = shape.microbatches(batch, microbatch)
        # Only under `dp` is a lone micro-batch unlike the first of several: it reduces its gradients as it goes.
        alone = microbatches == 1 and not shape.sharded and shape.shares * shape.cp > 1
        replicas = min(shape.replicas, 2) if self._shortcuts else shape.replicas
        family = _Family(shape.ep, replicas, shape.cp, shape.tp, shape.sharded, 1 if alone else 2)
        if not (trace := self._trace(family, microbatch)).scales:
            trace = self._trace(family._replace(replicas=shape.replicas), microbatch)
        return Estimate(
            trace, self._model.counts(shape.pp), shape, microbatches, self.card, self.links
        ).candidate()

    def _trace(self, family: _Family, microbatch: int) -> Trace:
        known = self._traces.setdefault(family, {})
        if microbatch not in known:
            last = [known[rows] for rows in sorted(known)[-2:]]
            if (
                self._shortcuts
                and len(last) == 2
                and last[0].microbatch < microbatch
                and last[0].is_like(last[1])
            ):
                return last[0].extrapolated(last[1], microbatch)
            known[microbatch] = self._dry_run(family, microbatch)
            self._traces[family] = known
        return known[microbatch]

    def _dry_run(self, family: _Family, microbatch: int) -> Trace:
        ids = np.arange(math.prod(family[:4])).reshape(family[:4])
        mesh = DeviceMesh(self.card.device_type, ids, ("ep", "fsdp" if family.sharded else "dp", "cp", "tp"))
        arguments = (self._job, mesh, family.ep * family.replicas * microbatch, family.microbatches)
        recording = None
        if self._is_short and not self._traces_exist():
            # A model that counts on having all its layers fails here, or calls them in another way.
            with contextlib.suppress(Exception):
                recording = dry_run(self._pool, self._model, *arguments)
            repeated = np.flatnonzero(self._model.counts(1)[0] > 1).tolist()
            if recording is None or not all(recording.calls[part] for part in repeated):
                self._model, self._is_short, recording = Shortened(self._whole, False), False, None
        recording = recording or dry_run(self._pool, self._model, *arguments)
        self._notes |= dict.fromkeys(recording.notes)
        return counted(recording, microbatch)

    def _traces_exist(self) -> bool:
        return any(self._traces.values())


def _until_slower(groups: Iterable[Iterable[Candidate]], ratio: float) -> list[Candidate]:
    """The groups up to the first that fits, but is `ratio` times slower than an earlier one."""
    found: list[Candidate] = []
    for group in groups:
        found += (new := list(group))
        if ratio * _fastest(found) < _fastest(new) < math.inf:
            break
    return found


def _merit(candidate: Candidate) -> tuple[bool, float]:
    return not candidate.fits, candidate.seconds if candidate.fits else candidate.peak_bytes


def _fastest(candidates: Iterable[Candidate]) -> float:
    return min((candidate.seconds for candidate in candidates if candidate.fits), default=math.inf)


def _advice(least: Candidate, usable: int, devices: int, searched: bool) -> Iterator[str]:
    activations = least.memory["activations"]
    state = least.peak_bytes - activations
    if not searched:
        yield "Another mesh: name none, and all are searched."
    if state < usable or activations > usable / 2:
        smaller = "a smaller micro-batch, " * (least.microbatch > 1)
        yield (
            f"Activations take {format_size(activations)}. Try {smaller}a shorter sequence, or recomputing the layers "
            "(--recompute) if you do not yet."
        )
    room = usable - min(activations, usable / 2)
    if state > room:
        needed = math.ceil(devices * state / room)
        yield (
            f"Weights, gradients and the optimizer take {format_size(state)} on each device. Shard them over "
            f"{needed:,} devices or more."
        )
    yield f"A device with {format_size(least.peak_bytes)} to use."
