"""`om.map_tasks`: independent tasks, shared out by work stealing."""

import operator
import pickle
import secrets
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from onemesh.layout.mesh import DeviceMesh
from onemesh.nested import mapped
from onemesh.runtime.protocol.commands import PerRank
from onemesh.runtime.protocol.functions import shipped
from onemesh.science.proximity import distances
from onemesh.science.tasks.stealing import Task, work
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.spmd import collect

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_tasks(
    fn: Callable[[Item], Result], items: Iterable[Item], mesh: DeviceMesh, *, start_on: int | None = None
) -> list[Result]:
    """`[fn(item) for item in items]`, computed by the workers of `mesh`.

    Items are dealt out in blocks, or all to rank `start_on`. A worker that runs out steals from the nearest
    that has some to spare. If a task raises, the others stop and `WorkerError` names it.
    """
    if not callable(fn):
        raise TypeError(f"map_tasks takes a function, then the items; {fn!r} cannot be called.")
    nearness = PerRank(distances(mesh).tolist())
    if start_on is not None and not 0 <= operator.index(start_on) < mesh.size:
        raise ValueError(f"start_on is {start_on}, but {mesh.label()} has ranks 0 to {mesh.size - 1}.")
    tasks = [_pickled(index, item, fn) for index, item in enumerate(items)]
    dealt: list[list[Task]] = [[] for _ in mesh.workers]
    for task in tasks:
        dealt[task[0] * mesh.size // len(tasks) if start_on is None else start_on].append(task)
    # Tasks on a "cuda" mesh find their worker's GPU as the current device; the bookkeeping needs none.
    on_cpus = DeviceMesh("cpu", mesh.workers)
    key, seed = secrets.token_bytes(32), draw_key()
    finished = collect(work, on_cpus, fn, PerRank(dealt), list(map(len, dealt)), nearness, key, seed).result()
    return [pickle.loads(result) for _, result in sorted(task for share in finished for task in share)]


def _compacted(item: object) -> object:
    """Pickled as it is, a row of a tensor would take the whole tensor with it."""
    if type(item) is not torch.Tensor or item.layout != torch.strided:
        return item
    is_part = item.untyped_storage().nbytes() > item.nbytes
    return item.detach().clone().requires_grad_(item.requires_grad) if is_part else item


def _pickled(index: int, item: object, fn: object) -> Task:
    try:
        # An item's class must come out as the one that `fn` knows, so both are shipped in one way.
        simple = type(item) in (int, float, str, bytes)
        return index, pickle.dumps(item) if simple else shipped(mapped(item, _compacted), fn)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(f"item {index} cannot be sent to a worker: {error}.") from error
