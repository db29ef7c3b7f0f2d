"""SPMD calls: one function that all workers of a mesh run together, each on its own pieces.

The function is called as `function(comm, *args)`, where `comm` is the mesh's communicator. In `args`, also inside
lists, tuples and dicts, a tensor becomes the local piece, a `PerRank` this rank's entry, and a `Resident` its
object. If the function raises on one worker, the others are released and the results fail.
"""

import pickle
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from onemesh.comm.communicator import Communicator
from onemesh.layout.layout import Layout
from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import mapped
from onemesh.runtime.controller.answers import Future
from onemesh.runtime.controller.api import current_pool
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Input, PerRank, RunSpmd, SpmdCall
from onemesh.runtime.protocol.functions import shipped
from onemesh.runtime.protocol.plans import Steps
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors import writes as writing
from onemesh.tensors.settings import share_settings
from onemesh.tensors.storage import Storage, fully_reduced, lock
from onemesh.tensors.tensor import Tensor, redistributed, wrap
from onemesh.tensors.values import Handle, Spec, Value, run_plan, spec_of


def pick(comm: Communicator, kept: list[torch.Tensor | None]) -> list[torch.Tensor]:
    return [tensor for tensor in kept if tensor is not None]


_Returns = Literal["pieces", "kept", "reply", "both"]


class Resident(Handle):
    """An object on each worker of a mesh. If it has `nbytes`, that counts as the worker's memory."""

    __slots__ = ()


def boxed(tensor: Tensor) -> Tensor:
    """The tensor with nothing pending and one range of each dimension on a worker: itself, or else a copy."""
    layout = fully_reduced(tensor._node).spec.layout
    return tensor if layout.holds(ordered := layout.ordered()) else redistributed(tensor, ordered)


class _Job:
    def __init__(
        self,
        function: Callable[..., object],
        mesh: DeviceMesh,
        args: Sequence[object],
        writes: Sequence[Tensor],
        name: str = "",
        checked: bool = False,
    ):
        self.pool: Pool = current_pool()
        self.mask = self.pool.attach(mesh)
        share_settings(self.pool)
        self._mesh, self._function, self._writes = mesh, function, writes
        writing.prepare([tensor._node for tensor in writes])
        self._inputs: list[Handle] = []
        self._varies = False
        written = []

        def convert(leaf: object) -> object:
            self._varies |= isinstance(leaf, PerRank)
            if not isinstance(leaf, Tensor | Handle):
                return leaf
            held = leaf._node.current() if isinstance(leaf, Tensor) else leaf
            held.pool.require_open()
            if self.mask & ~held.mask or (
                isinstance(held, Value) and held.spec.layout.mesh.workers != mesh.workers
            ):
                raise ValueError(f"An argument lives on other workers than {mesh!r}: redistribute it first.")
            if any(leaf is tensor for tensor in writes):
                written.append(len(self._inputs))
            self._inputs.append(held)
            return Input(len(self._inputs) - 1)

        self._args = mapped(tuple(args), convert)
        handles = [held.handle for held in self._inputs]
        self._task = SpmdCall(
            name or getattr(function, "__name__", "a task"),
            b"",
            mesh.workers,
            mesh.device_type,
            handles,
            user_site(),
            "reply",
            writes=written,
            path=sys.path[:],
            checked=checked,
        )

    def _call(self, rank: int) -> bytes:
        args = mapped(self._args, lambda leaf: leaf.values[rank] if isinstance(leaf, PerRank) else leaf)
        return shipped((self._function, args), self._function, *filter(callable, args))

    def commands(self, request: int | None, returns: _Returns, outputs: Sequence[Handle]) -> list[RunSpmd]:
        task = replace(self._task, returns=returns, outputs=[held.handle for held in outputs])
        common = None if self._varies else self._call(0)
        specs = [held.spec for held in outputs if isinstance(held, Value)]
        return [
            RunSpmd(
                1 << worker,
                request,
                replace(
                    task,
                    pickled=common or self._call(rank),
                    pieces=[s.piece(s.layout.local_shape(rank)) for s in specs],
                ),
            )
            for rank, worker in enumerate(self._mesh.workers)
        ]

    def send(self, returns: _Returns, outputs: Sequence[Handle]) -> None:
        commands = self.commands(None, returns, outputs)
        with writing.writing(nodes := [tensor._node for tensor in self._writes]):
            self.pool.stream.extend(commands)
            writing.finish(nodes)
        self.pool.stream.carried(sum(len(command.call.pickled) for command in commands))

    def ask(self, returns: _Returns, outputs: Sequence[Handle]) -> Future[list[Any]]:
        future = self.pool.request(
            self._mesh.workers,
            lambda request: self.commands(request, returns, outputs),
            lambda replies: [pickle.loads(reply) for reply in replies],
        )
        writing.finish([tensor._node for tensor in self._writes])
        return future


def launch(
    function: Callable[..., object],
    mesh: DeviceMesh,
    *args: object,
    outputs: Sequence[tuple[Layout, torch.dtype]] = (),
    writes: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Returns at once, outside autograd. `function` returns its pieces of `outputs`, and may change `writes`."""
    job = _Job(function, mesh, args, writes)
    values = [Value(spec_of(job.pool, layout, dtype)) for layout, dtype in outputs]
    job.send("pieces", values)
    return [wrap(Storage(value)) for value in values]


def keep(
    function: Callable[..., object], mesh: DeviceMesh, *args: object, writes: Sequence[Tensor] = ()
) -> Resident:
    """Returns at once. What `function` returns stays on each worker."""
    job = _Job(function, mesh, args, writes)
    resident = Resident(job.pool, job.mask)
    job.send("kept", [resident])
    return resident


def collect(
    function: Callable[..., object], mesh: DeviceMesh, *args: object, writes: Sequence[Tensor] = ()
) -> Future[list[Any]]:
    """A future of what `function` returns, by rank."""
    return _Job(function, mesh, args, writes).ask("reply", [])


def keep_and_collect(
    function: Callable[..., object], mesh: DeviceMesh, *args: object, name: str = "", checked: bool = False
) -> tuple[Resident, list[Any]]:
    """Waits. `function` returns a pair: an object to keep, and a reply. Gives the objects, and the replies."""
    job = _Job(function, mesh, args, (), name, checked)
    resident = Resident(job.pool, job.mask)
    return resident, job.ask("both", [resident]).result()


def adopt(kept: Resident, specs: Sequence[Spec]) -> list[Tensor]:
    """Make tensors of a kept list of pieces, leaving out its Nones."""
    if not specs:
        return []
    values = [Value(spec) for spec in specs]
    _Job(pick, specs[0].layout.mesh, [kept], ()).send("pieces", values)
    return [wrap(Storage(value)) for value in values]


def run_steps(
    key: Hashable,
    plan: Callable[[], Steps],
    inputs: Sequence[Tensor],
    outputs: Sequence[Spec],
    scalars: Sequence[object] = (),
) -> list[Tensor]:
    """`run_plan` on tensors. Unlike an SPMD call, it is an op like any other."""
    with lock:
        held, values = [x._node.current() for x in inputs], list(map(Value, outputs))
        for value in held:
            value.pool.require_open()
        run_plan(key, plan, held, values, scalars)
    return [wrap(Storage(value)) for value in values]


def in_layout(tensor: torch.Tensor, layout: Layout) -> Tensor:
    """The tensor itself, if it is laid out so already; or else a differentiable copy."""
    if isinstance(tensor, Tensor) and fully_reduced(tensor._node).spec.layout.holds(layout):
        return tensor
    return redistributed(tensor, layout, current_pool())
