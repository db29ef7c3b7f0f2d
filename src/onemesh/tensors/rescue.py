"""Puts tensors together again from the pieces that live workers still have."""

import contextlib
import pickle
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.errors import WorkerLost
from onemesh.layout import spans
from onemesh.layout.layout import Layout
from onemesh.layout.spans import Box
from onemesh.layout.succession import successors_of
from onemesh.runtime.controller.pool import Pool
from onemesh.runtime.protocol.commands import Input, RunSpmd, SpmdCall
from onemesh.runtime.protocol.packing import put, take
from onemesh.runtime.protocol.sites import user_site
from onemesh.tensors.storage import Node, Storage, lock
from onemesh.tensors.values import Spec, Value, spec_of

T = TypeVar("T")

# The pools in which a pass of a `Recovery` is under way. It chooses the meshes for all their tensors at once.
recovering: weakref.WeakSet[Pool] = weakref.WeakSet()


class _Errand(NamedTuple):
    """One worker's part in putting one tensor together. Peers are ranks."""

    sends: list[tuple[int, torch.Tensor | Input, Box]]
    receives: list[tuple[int, Box]]
    result: tuple[tuple[int, ...], torch.dtype, str] | None  # with its device's type


def put_together(comm: Communicator, errands: Sequence[Sequence[object]]) -> list[torch.Tensor]:
    results = []
    for sends, receives, result in map(_Errand._make, errands):
        parts = [(peer, take(piece, box).cpu()) for peer, piece, box in sends]  # type: ignore[arg-type]
        rooms = [
            (peer, torch.empty(spans.box_shape(box), dtype=result[1])) for peer, box in receives if result
        ]
        comm.exchange(parts, rooms)
        if result is not None:
            shape, dtype, device_type = result
            whole = rooms[0][1] if len(rooms) == 1 else torch.empty(shape, dtype=dtype)
            for (_, box), (_, room) in zip(receives, rooms) if len(rooms) > 1 else ():
                put(whole, box, room)
            results.append(devices.get(devices.get(device_type).current()).upload(whole))
    return results


def holders(copies: Sequence[Value], lost: Collection[int]) -> dict[Box, list[tuple[int, Value]]] | None:
    """For each box of a tensor, the live workers that have it in one of these copies, which are split alike.

    None if some box is gone.
    """
    found: dict[Box, list[tuple[int, Value]]] = {}
    for copy in copies:
        layout = copy.spec.layout
        for worker, box in zip(layout.mesh.workers, layout.boxes):
            if all(box):
                found.setdefault(box, []).extend([(worker, copy)] * (worker not in lost))
    whole = all(found.values()) and not any(copy.spec.layout.partial for copy in copies)
    return found if whole else None


def failed(pool: Pool, values: Iterable[Value]) -> set[int]:
    """The handles of those that are not known to be sound. A healthy worker may hold what a failed one has sent."""
    values = list(values)
    if not values:
        return set()
    answers = pool.ask(pool.alive, "failed", {value.handle: value.mask for value in values}).result()
    found = {handle for own in answers for handle in own}
    silenced = sum(1 << worker for worker in pool.have_failed.intersection(pool.lost))
    return found | {value.handle for value in values if value.mask & silenced}


def rebuilt(pool: Pool, copies: Sequence[Sequence[Value]], targets: Sequence[Spec]) -> list[Value]:
    """Each tensor with its target's spec, from copies that have `holders`. It does not wait."""
    sources = [boxes for own in copies if (boxes := holders(own, pool.lost)) is not None]
    if len(sources) < len(copies):  # A holder has been lost since the caller looked.
        worker = next(reversed(pool.lost))
        raise WorkerLost(pool.lost[worker], worker)
    for spec in targets:
        pool.attach(spec.layout.mesh)
    held = {worker for boxes in sources for pairs in boxes.values() for worker, _ in pairs}
    workers = tuple(sorted(held.union(*(spec.layout.mesh.workers for spec in targets))))
    ranks, results = {worker: rank for rank, worker in enumerate(workers)}, list(map(Value, targets))
    errands: dict[int, list[tuple[object, ...]]] = {worker: [] for worker in workers}
    calls = {
        worker: SpmdCall("a recovery", b"", workers, "cpu", [], user_site(), "pieces", [], [])
        for worker in workers
    }
    for boxes, result in zip(sources, results):
        layout, own = result.spec.layout, dict[int, _Errand]()
        for worker, wanted in zip(layout.mesh.workers, layout.boxes):
            piece = result.spec.piece(spans.box_shape(wanted))
            own[worker] = _Errand([], [], (piece.shape, piece.dtype, layout.mesh.device_type))
            calls[worker].outputs += [result.handle]  # type: ignore[operator]
            calls[worker].pieces += [piece]  # type: ignore[operator]
        for rank, (worker, wanted) in enumerate(zip(layout.mesh.workers, layout.boxes)):
            for box in [wanted] if wanted in boxes else boxes:
                common = [spans.overlap(*pair) for pair in zip(box, wanted)]
                if all(there for there, _ in common):
                    pairs = boxes[box]
                    sender, copy = next(
                        (pair for pair in pairs if pair[0] == worker), pairs[rank % len(pairs)]
                    )
                    calls[sender].inputs += [copy.handle]  # type: ignore[operator]
                    send = ranks[worker], Input(len(calls[sender].inputs) - 1), tuple(c[0] for c in common)
                    own.setdefault(sender, _Errand([], [], None)).sends.append(send)
                    own[worker].receives.append((ranks[sender], tuple(c[1] for c in common)))
        for worker, errand in own.items():
            errands[worker].append(tuple(errand))
    for worker, call in calls.items():
        call.pickled = pickle.dumps((put_together, (errands[worker],)))
    pool.stream.extend([RunSpmd(1 << worker, None, call) for worker, call in calls.items()])
    return results


def carried(spec: Spec, layout: Layout) -> Spec:
    return spec_of(spec.pool, layout, spec.dtype, spec.strides, spec.bits, spec.gathered_on_use)


def settle(storage: Storage, value: Value) -> None:
    """The storage has come to another mesh. If it is a sharded parameter's, it is gathered there."""
    storage.replace(value)
    if value.spec.gathered_on_use:
        storage.parameter.layout = storage.parameter.layout.carried_to(value.spec.layout.mesh)


def whole_copy(storage: Storage, lost: Collection[int]) -> Value | None:
    """Its pieces, or those of a parameter that is gathered, if the live workers have all of them."""
    if type(storage) is not Storage or type(storage.value) is not Value:
        return None
    copies = (storage.value, storage.gathered if storage.value.spec.gathered_on_use else None)
    return next((copy for copy in copies if copy is not None and holders([copy], lost) is not None), None)


def onto_survivors(storages: Iterable[Storage]) -> bool:
    """After a loss outside any `Recovery`: if all of these that it has touched are still whole, they go to meshes
    without the lost workers. Says whether any has.
    """
    with lock:
        touched = [
            s for s in dict.fromkeys(storages) if type(s) is Storage and s.value.spec.has_lost_a_worker
        ]
        if not touched or touched[0].value.pool in recovering or not (values := _copies(touched)):
            return False
        for storage, value in zip(touched, values):
            settle(storage, value)
    return True


def reading(node: Node, read: Callable[[Node], T]) -> T:
    """`read(node)`, or else the same of a copy that the survivors of a loss have made."""
    try:
        return read(node)
    except WorkerLost:
        with lock:
            copies = _copies([node.storage]) if node.storage.value.spec.has_lost_a_worker else []
            if not copies or (type(node) is not Storage and not onto_survivors([node.storage])):
                raise
    return reading(Storage(copies[0]) if type(node) is Storage else node, read)


def _copies(storages: Sequence[Storage]) -> list[Value]:
    """Of all of them, or of none."""
    pool = storages[0].value.pool
    with contextlib.suppress(WorkerLost):
        wholes = [whole for storage in storages if (whole := whole_copy(storage, pool.lost))]
        if len(wholes) == len(storages) and pool.alive and not failed(pool, wholes):
            layouts = [storage.value.spec.layout.present() for storage in storages]
            meshes = [successors_of([x.mesh], pool.lost, (), pool.alive).get(x.mesh, x.mesh) for x in layouts]
            specs = [
                carried(s.value.spec, x.carried_to(mesh)) for s, x, mesh in zip(storages, layouts, meshes)
            ]
            return rebuilt(pool, [[whole] for whole in wholes], specs)
    return []
