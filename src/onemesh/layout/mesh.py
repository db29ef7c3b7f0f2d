"""DeviceMesh, a grid of workers, and the arithmetic of ranks along its dimensions."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

DEVICE_TYPES = ("cpu", "cuda")


class DeviceMesh:
    """Workers arranged in a grid, given as a nested list of their ids.

    A mesh is immutable, and equal meshes are one object. A worker's rank is its row-major place.
    """

    _interned: ClassVar[dict[tuple[object, ...], "DeviceMesh"]] = {}

    device_type: str
    shape: tuple[int, ...]
    workers: tuple[int, ...]
    mesh_dim_names: tuple[str, ...] | None
    coordinates: tuple[tuple[int, ...], ...]

    def __new__(
        cls, device_type: str, worker_ids: ArrayLike, mesh_dim_names: Sequence[str] | None = None
    ) -> "DeviceMesh":
        if device_type not in DEVICE_TYPES:
            raise ValueError(f'device_type is {device_type!r}, but must be "cpu" or "cuda".')
        try:
            ids = np.asarray(worker_ids)
        except ValueError:
            raise ValueError(f"worker_ids {worker_ids!r} is ragged: its rows must be equally long.") from None
        if ids.size == 0 or ids.dtype.kind not in "iu" or ids.min() < 0:
            raise ValueError(f"worker_ids must hold one or more integers from 0 up, not {worker_ids!r}.")
        workers = tuple(ids.ravel().tolist())
        if len(set(workers)) != len(workers):
            raise ValueError(f"worker_ids {worker_ids!r} names a worker twice.")
        names = checked_names(mesh_dim_names, ids.ndim)
        key = (device_type, ids.shape, workers, names)
        if key not in cls._interned:
            coordinates = tuple(itertools.product(*map(range, ids.shape)))
            mesh = cls._interned[key] = super().__new__(cls)
            mesh.__dict__.update(device_type=device_type, shape=ids.shape, workers=workers)
            mesh.__dict__.update(mesh_dim_names=names, coordinates=coordinates)
        return cls._interned[key]

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A DeviceMesh cannot be changed: make a new one.")

    def __reduce__(self) -> tuple[object, ...]:
        return _mesh, (self.device_type, self.shape, _described(self), self.mesh_dim_names)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return len(self.workers)

    @property
    def worker_ids(self) -> Any:
        """The nested list that the mesh was made from."""
        return np.reshape(self.workers, self.shape).tolist()

    def unbind(self, name: str | int) -> list["DeviceMesh"]:
        """One sub-mesh for each index along a dimension, without that dimension."""
        names = self.mesh_dim_names
        if isinstance(name, int) and -self.ndim <= name < self.ndim:
            axis = name % self.ndim
        elif isinstance(name, str) and names and name in names:
            axis = names.index(name)
        else:
            raise ValueError(f"{self.label()} has no dimension {name!r}.")
        slabs = np.moveaxis(np.reshape(self.workers, self.shape), axis, 0)
        if self.ndim == 1:
            return [DeviceMesh(self.device_type, [worker]) for worker in slabs]
        rest = names and names[:axis] + names[axis + 1 :]
        return [DeviceMesh(self.device_type, slab, rest) for slab in slabs]

    def label(self) -> str:
        """The mesh as messages name it: `mesh (dp=2, tp=2)`."""
        names = self.mesh_dim_names
        sizes = (f"{name}={n}" for name, n in zip(names, self.shape)) if names else map(str, self.shape)
        return f"mesh ({', '.join(sizes)})"

    def __repr__(self) -> str:
        names = f", {list(self.mesh_dim_names)}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {self.worker_ids}{names})"


class _Grid(NamedTuple):
    """Workers whose ids go up by a fixed step along each dimension."""

    first: int
    steps: tuple[int, ...]

    def ids(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.first + np.tensordot(np.array(self.steps, int), np.indices(shape), 1)


@functools.cache
def _described(mesh: DeviceMesh) -> _Grid | tuple[int, ...]:
    """Every plan names its mesh, so most meshes travel as a few numbers."""
    ids = np.reshape(mesh.workers, mesh.shape)
    steps = (int(np.diff(ids, axis=axis).flat[0]) if size > 1 else 0 for axis, size in enumerate(mesh.shape))
    grid = _Grid(mesh.workers[0], tuple(steps))
    return grid if np.array_equal(grid.ids(mesh.shape), ids) else mesh.workers


@functools.cache
def _mesh(
    device_type: str, shape: tuple[int, ...], workers: _Grid | tuple[int, ...], names: tuple[str, ...] | None
) -> DeviceMesh:
    return DeviceMesh(
        device_type, workers.ids(shape) if isinstance(workers, _Grid) else np.reshape(workers, shape), names
    )


@functools.cache
def ranks_of(mesh: DeviceMesh) -> Mapping[int, int]:
    """By worker."""
    return {worker: rank for rank, worker in enumerate(mesh.workers)}


@functools.cache
def mesh_mask(mesh: DeviceMesh) -> int:
    """A bit for each of its workers."""
    return sum(1 << worker for worker in mesh.workers)


def real_axes(mesh: DeviceMesh, axes: Iterable[int]) -> tuple[int, ...]:
    """Those of more than one worker."""
    return tuple([axis for axis in axes if mesh.shape[axis] > 1])


def checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mesh_dim_names must be a list of strings, not {names!r}.")
    if len(names) != ndim or len(set(names)) != ndim:
        raise ValueError(f"mesh_dim_names is {list(names)}, but the mesh needs {ndim} different names.")
    return tuple(names)


def count_along(mesh: DeviceMesh, axes: Iterable[int]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def index_along(mesh: DeviceMesh, rank: int, axes: Iterable[int]) -> int:
    """A rank's row-major place among the ranks that differ from it along `axes` only."""
    index = 0
    for axis in axes:
        index = index * mesh.shape[axis] + mesh.coordinates[rank][axis]
    return index


def ranks_along(mesh: DeviceMesh, rank: int, axes: Sequence[int]) -> list[int]:
    """The ranks that differ from `rank` along `axes` only, itself included."""
    ranks = [0]
    for axis, (size, own) in enumerate(zip(mesh.shape, mesh.coordinates[rank])):
        ranks = [
            outer * size + index for outer in ranks for index in (range(size) if axis in axes else [own])
        ]
    return ranks


def checked_mesh(mesh: object) -> DeviceMesh:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"Expected a DeviceMesh, such as om.init_device_mesh gives, not {mesh!r}.")
    return present(mesh)


# The meshes that a recovery has replaced. Users and models go on naming the old ones.
successors: dict[DeviceMesh, DeviceMesh] = {}


def present(mesh: DeviceMesh) -> DeviceMesh:
    while mesh in successors:
        mesh = successors[mesh]
    return mesh
