"""`om.Particles`: particles in a box, each owned by the worker in whose region it lies."""

import contextlib
import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from onemesh.layout.mesh import DeviceMesh
from onemesh.layout.spans import even_counts
from onemesh.science.expressions.program import CannotCompile
from onemesh.science.expressions.tracing import Symbol, Tracer
from onemesh.science.irregular.numbering import Numbering, row_layout
from onemesh.science.irregular.tensor import IrregularTensor, as_rows, as_tensor, stored_in
from onemesh.science.particles import cloud
from onemesh.science.particles.owners import Segments
from onemesh.science.particles.transfers import Transfer, grid_of
from onemesh.science.proximity import hosts_of
from onemesh.tensors.spmd import collect, keep, launch
from onemesh.tensors.storage import fully_reduced
from onemesh.torch_compat import internals

if TYPE_CHECKING:
    from onemesh.science.partition import Partition

_TOLERANCE = 1.1  # the imbalance above which the regions are moved


class Particles:
    """`positions` and each field have one row for each particle, always in the order in which they were given.

    `box` is a length, a length for each axis, or a (low, high) pair for each axis. `periodic` may differ by
    axis. Neighbour lists reach `skin` beyond the cutoff, and are kept until a particle has moved half that.
    """

    def __init__(
        self,
        positions: ArrayLike,
        mesh: DeviceMesh,
        box: ArrayLike,
        cutoff: float,
        periodic: bool | Sequence[bool] = True,
        fields: Mapping[str, ArrayLike] | None = None,
        *,
        skin: float | None = None,
    ) -> None:
        hosts_of(mesh)
        positions = as_tensor(positions)
        positions = positions[:, None] if positions.ndim == 1 else positions
        if positions.ndim != 2 or not 1 <= positions.shape[1] <= 3 or positions.is_complex():
            raise ValueError(f"positions has shape {tuple(positions.shape)}: give 1 to 3 real numbers a row.")
        self.device_mesh = mesh
        self._space = _checked_space(positions.shape[1], box, cutoff, periodic, skin)
        self._dtype = torch.float32 if positions.dtype == torch.float32 else torch.float64
        owners = np.repeat(np.arange(mesh.size), even_counts(len(positions), mesh.size))
        self._numbering = Numbering.of_owners(mesh, owners)
        self._fields: dict[str, IrregularTensor] = {}
        self["positions"] = positions
        for name, values in (fields or {}).items():
            self[name] = values
        self._cloud = keep(cloud.Cloud, mesh, self._space)
        self.rebalance()

    @property
    def positions(self) -> IrregularTensor:
        return self["positions"]

    @positions.setter
    def positions(self, values: ArrayLike) -> None:
        self["positions"] = values

    @property
    def box(self) -> np.ndarray:
        """A (low, high) pair for each axis. Assigning to it leaves the positions as they are, but for wrapping."""
        ends = np.array(self._space[:2]).T
        ends.flags.writeable = False  # A write would change nothing.
        return ends

    @box.setter
    def box(self, box: ArrayLike) -> None:
        low, _, periodic, cutoff, skin = self._space
        self._change_space(_checked_space(len(low), box, cutoff, periodic, skin))

    @property
    def cutoff(self) -> float:
        return self._space.cutoff

    @cutoff.setter
    def cutoff(self, cutoff: float) -> None:
        low, _, periodic, before, skin = self._space
        self._change_space(
            _checked_space(len(low), self.box, cutoff, periodic, skin * (float(cutoff) / before))
        )

    @property
    def periodic(self) -> tuple[bool, ...]:
        return self._space.periodic

    @property
    def skin(self) -> float:
        return self._space.skin

    def __getitem__(self, name: str) -> IrregularTensor:
        if name not in self._fields:
            raise KeyError(f"there is no field {name!r}: the fields are {', '.join(self._fields)}.")
        return self._fields[name]

    def __setitem__(self, name: str, values: ArrayLike) -> None:
        """Add a field, or replace one, with a copy of `values`."""
        if not isinstance(name, str):
            raise TypeError(f"a field's name is a string, not {name!r}.")
        if values is self._fields.get(name, self):  # as after `+=`
            return
        values = as_rows(values)
        shape = (len(self), len(self._space.low)) if name == "positions" else (len(self), *values.shape[1:])
        if values.shape != shape:
            raise ValueError(f"{name} has shape {tuple(values.shape)}, but the particles need {shape}.")
        if values.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but particles carry none: detach it.")
        stored = stored_in(self._numbering, values.to(self._dtype) if name == "positions" else values)
        self._fields[name] = IrregularTensor(stored.clone(), self._numbering)

    def __delitem__(self, name: str) -> None:
        if self[name] is self.positions:
            raise ValueError("particles cannot do without their positions.")
        del self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return self._numbering.size

    def __repr__(self) -> str:
        return f"Particles({len(self)} with {', '.join(self._fields)}, {self.device_mesh})"

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of particles that each rank owns."""
        return self._numbering.counts

    @property
    def owners(self) -> np.ndarray:
        """The rank that owns each particle."""
        return self._numbering.owners()

    @property
    def imbalance(self) -> float:
        return max(self.counts) * len(self.counts) / len(self) if len(self) else 1.0

    def pair_forces(self, force: Callable[..., object]) -> Any:
        """The force on each particle from all others within the cutoff. Migrates first, if it is time to.

        `force(r)` gives the size of the force at distance r, positive if it repels. `force(r, a, b)` also sees
        the fields of the particle and its neighbour, as in `a.charge` or `table[a.kind, b.kind]`. If it gives
        `(force, energy)`, the result is `(forces, energies)`, where each particle has half the energy of each
        of its pairs.
        """
        tracer, columns = Tracer(looks_up=True), {"positions": 0}
        sides = [_PairMember(tracer, field, self._fields, columns) for field in (1, 2)]
        result = force(tracer.load(0), *(sides if _wants_fields(force) else ()))
        results = list(result) if isinstance(result, tuple | list) else [result]
        if len(results) not in (1, 2):
            raise CannotCompile(
                f"a pair force gives a force, or a force and an energy, not {len(results)} values."
            )
        program, scalars = tracer.finish(results)
        self._refuse_gradients(columns, [*scalars, *tracer.tables])
        self._check_indices(tracer, columns)
        given = self._cloud, program, [float(scalar) for scalar in scalars], tracer.entries()

        def computed() -> tuple[IrregularTensor, ...]:
            numbering, fields = self._numbering, [self._stored(name) for name in columns]
            outputs = [
                (numbering.layout(fields[0].shape[1:]), self._dtype),
                (numbering.layout(), self._dtype),
            ]
            pieces = launch(
                cloud.pair_forces, self.device_mesh, *given, *fields, outputs=outputs[: len(results)]
            )
            return tuple(IrregularTensor(piece, numbering) for piece in pieces)

        # Workers go on from the check to the forces, while its answer travels.
        has_drifted, tensors = self._check(), computed()
        if has_drifted():
            self._migrate(False)
            tensors = computed()
        return tensors if len(results) == 2 else tensors[0]

    def deposit(self, weights: ArrayLike, like: torch.Tensor) -> torch.Tensor:
        """A grid laid out as `like`, in which each particle's weight is shared among the points of its cell.

        `weights` is a number, or has a row for each particle. Rows that are vectors give a grid for each component.
        """
        transfer, ndim = self._transfer(like, "like"), len(self._space.low)
        dtype = like.dtype if like.is_floating_point() or like.is_complex() else self._dtype
        rows: Any = as_rows(weights)
        if rows.ndim and (len(rows) != len(self) or like.shape[:-ndim] not in ((), rows.shape[1:])):
            needed = (len(self), *like.shape[:-ndim])
            raise ValueError(
                f"weights has shape {tuple(rows.shape)}, but the particles and the grid need {needed}."
            )
        if not rows.ndim:
            rows = IrregularTensor(torch.ones_like(self._numbering.ids, dtype=dtype) * rows, self._numbering)
        stored = stored_in(self._numbering, rows).to(dtype.to_complex() if rows.is_complex() else dtype)
        grids = transfer.deposit(stored.unsqueeze(-1).flatten(1))
        fully_reduced(grids._node)  # type: ignore[attr-defined]
        return grids.view((*rows.shape[1:], *like.shape[-ndim:]))

    def sample(self, field: torch.Tensor) -> IrregularTensor:
        """The grid's value at each particle, from the points of its cell. Leading dimensions are components."""
        field = as_tensor(field)
        transfer, ndim = self._transfer(field, "field"), len(self._space.low)
        field = field if field.is_floating_point() or field.is_complex() else field.to(self._dtype)
        rows = transfer.sample(field[None].flatten(0, -ndim - 1))
        return IrregularTensor(rows.view((len(self), *field.shape[:-ndim])), self._numbering)

    def _check_indices(self, tracer: Tracer, columns: Mapping[str, int]) -> None:
        """Those of the tables that a force reads. The kernel does not look."""
        for column, size in tracer.indices:
            name = max((name for name in columns if columns[name] <= column), key=columns.__getitem__)
            if (field := self._stored(name)).is_floating_point():
                raise TypeError(f"{name} is {field.dtype}, but a table's index must be a field of integers.")
            values = field if field.ndim == 1 else field[:, column - columns[name]]
            if len(self) and bool(((values < 0) | (values >= size)).any()):
                least, most = values.min().item(), values.max().item()
                raise IndexError(f"{name} runs from {least} to {most}, but indexes a table of size {size}.")

    def _transfer(self, grid: object, name: str) -> Transfer:
        layout = grid_of(grid, self.device_mesh, self._space, name)
        self._refuse_gradients(["positions"])
        self._check(measure=False)()
        return Transfer(self._space, layout, self._numbering, self._stored("positions"))

    def bounce(self, velocity: str | None = None) -> None:
        """Mirror particles that have crossed a closed wall back inside, and reverse the field `velocity`."""
        for axis, (low, high, periodic) in enumerate(zip(*self._space[:3])):
            if not periodic:
                x = self.positions[:, axis]
                folded = (x - low) % (2 * (high - low))
                outside, back = (x < low) | (x > high), folded > high - low
                if velocity is not None:
                    self[velocity][:, axis] *= 1 - 2 * (outside & back)
                inside = low + torch.where(back, 2 * (high - low) - folded, folded)
                x.copy_(torch.where(outside, inside.clamp(low, high), x))

    def migrate(self, partition: "Partition | ArrayLike | None" = None) -> None:
        """Wrap the positions into a periodic box, and take each particle with its fields to its owner.

        A partitioner's result, or a rank for each particle, sets the regions until the next `rebalance`.
        """
        self._check(measure=False)()
        if partition is None:
            return self._migrate(False)
        from onemesh.science.partition.result import checked_labels  # which needs SciPy

        labels = checked_labels(partition, len(self), self.device_mesh.size)
        positions = cloud.wrapped(self.positions.to_torch(), self._space)
        low, high = (torch.tensor(ends, dtype=torch.float64) for ends in self._space[:2])
        self._limit = math.inf
        self._migrate(Segments.fitting(positions, torch.tensor(labels), low, high - low))

    def rebalance(self, weights: ArrayLike | None = None) -> None:
        """Move the regions so that each has the same number of particles, or the same weight, and migrate.

        Balancing by number also happens unasked as particles clump, except after `weights` were given.
        """
        self._check(measure=False)()
        if weights is not None:
            weights = as_rows(weights)
            if weights.shape != (len(self),) or not bool((weights.isfinite() & weights.ge(0)).all()):
                raise ValueError(f"weights must be {len(self)} finite numbers, none of them negative.")
        self._limit = math.inf
        self._migrate(True if weights is None else stored_in(self._numbering, weights))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The positions and the fields, in the user's order: what `save` and `load` keep. Its metadata has the box."""
        state = OrderedDict((name, field.to_tensor()) for name, field in self._fields.items())
        internals.set_state_metadata(state, {"": {"box": self.box.tolist(), "periodic": list(self.periodic)}})
        return state

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        for name, values in state.items():
            if name in self._fields:
                self[name].load_state_dict({"values": values})
            else:
                self[name] = values
        saved: Any = (internals.state_metadata(state) or {}).get("", {})
        box, periodic = saved.get("box", self.box), saved.get("periodic", self.periodic)
        self._change_space(_checked_space(len(self._space.low), box, self.cutoff, periodic, self.skin))

    def _stored(self, name: str) -> torch.Tensor:
        return stored_in(self._numbering, self._fields[name])

    def _refuse_gradients(self, fields: Iterable[str], scalars: Sequence[object] = ()) -> None:
        given = [*((name, self[name]) for name in fields), *(("A tensor of the force", x) for x in scalars)]
        for name, x in given:
            if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
                raise ValueError(
                    f"{name} requires a gradient, but none passes through positions or forces: detach it."
                )

    def _change_space(self, space: cloud.Space) -> None:
        before = self._space, self._cloud
        self._space, self._cloud = space, keep(cloud.Cloud, self.device_mesh, space)
        try:
            self.rebalance()
        except ValueError:
            self._space, self._cloud = before
            raise

    def _check(self, measure: bool = True) -> Callable[[], bool]:
        """Gives what says whether the particles have drifted. That raises if one is where none can be."""
        arguments = (self._cloud, self._stored("positions"), self._numbering.ids, measure)
        future = collect(cloud.check_positions, self.device_mesh, *arguments)

        def has_drifted() -> bool:
            checks = future.result()
            if invalid := [check.invalid for check in checks if check.invalid]:
                index, place = min(invalid)
                finite = all(map(math.isfinite, place))
                cause = "outside the closed box: `bounce` brings it back" if finite else "which is not finite"
                raise ValueError(f"particle {index} is at {place}, {cause}.")
            return any(check.drifted for check in checks)

        return has_drifted

    def _migrate(self, regions: bool | torch.Tensor | Segments) -> None:
        mesh, (positions, *others) = self.device_mesh, map(self._stored, self._fields)
        counts = collect(cloud.plan_migration, mesh, self._cloud, positions, regions).result()
        if regions is False and max(counts) > self._limit:
            regions = True
            counts = collect(cloud.plan_migration, mesh, self._cloud, positions, regions).result()
        if regions is True:  # Ties, as on a lattice, may put the tolerance out of reach.
            self._limit = max(_TOLERANCE * len(self) / mesh.size, 1.02 * max(counts))
        moving = [*others, self._numbering.ids]
        outputs = [(row_layout(mesh, counts, x.shape[1:]), x.dtype) for x in (positions, *moving)]
        *arrived, ids = launch(cloud.migrate, mesh, self._cloud, *moving, outputs=outputs)
        self._numbering = Numbering(mesh, tuple(counts), ids)
        # The fields stay the same objects, so that the user's variables go on meaning them.
        for field, stored in zip(self._fields.values(), arrived):
            field._stored, field._numbering = stored, self._numbering


class _PairMember:
    """One particle of a pair. A field is a symbol, or a tuple of them if its rows are vectors."""

    def __init__(
        self, tracer: Tracer, side: int, fields: Mapping[str, IrregularTensor], columns: dict[str, int]
    ) -> None:
        self._tracer, self._side, self._fields, self._columns = tracer, side, fields, columns

    def __getitem__(self, name: str) -> Symbol | tuple[Symbol, ...]:
        field = self._fields.get(name)
        if field is None or field.ndim > 2 or field.is_complex():
            raise CannotCompile(
                f"a pair force reads real numbers and vectors, and no field {name!r} has them."
            )
        used = sum(math.prod(self._fields[known].shape[1:]) for known in self._columns)
        start = self._columns.setdefault(name, used)
        symbols = [self._tracer.load(self._side, (start + k,)) for k in range(math.prod(field.shape[1:]))]
        return tuple(symbols) if field.ndim == 2 else symbols[0]

    __getattr__ = __getitem__


def _wants_fields(force: Callable[..., object]) -> bool:
    try:
        signature = inspect.signature(force)
    except ValueError:  # a builtin, such as torch.exp
        return False
    for count in (1, 3):
        with contextlib.suppress(TypeError):
            signature.bind(*[None] * count)
            return count == 3
    raise TypeError(f"a pair force takes (r), the distance, or (r, a, b) to read fields; not {signature}.")


def _checked_space(
    dimensions: int, box: ArrayLike, cutoff: float, periodic: bool | Sequence[bool], skin: float | None
) -> cloud.Space:
    ends = as_tensor(box).double().numpy(force=True)
    if ends.shape == (2, dimensions) != (2, 2) or (ends.shape == (2,) and dimensions == 1):
        ends = ends.T.reshape(dimensions, 2)  # two corners
    elif ends.shape in ((), (dimensions,)):
        ends = np.stack([np.zeros(dimensions), np.broadcast_to(ends, dimensions)], 1)
    if ends.shape != (dimensions, 2) or not (np.isfinite(ends).all() and (ends[:, 0] < ends[:, 1]).all()):
        raise ValueError(
            f"box is {as_tensor(box).tolist()}: give a positive length, or for each of the {dimensions} axes "
            "a length or a (low, high) pair."
        )
    wraps = np.asarray(periodic)
    if wraps.shape not in ((), (dimensions,)) or wraps.dtype.kind not in "bi":
        raise ValueError(
            f"periodic is {periodic!r}: give True or False, or one for each of the {dimensions} axes."
        )
    wraps = np.broadcast_to(wraps.astype(bool), dimensions)
    cutoff, skin = float(cutoff), float(0.12 * cutoff if skin is None else skin)
    if not (0 < cutoff < math.inf and 0 <= skin < math.inf):
        raise ValueError(f"cutoff must be positive and skin not negative, but they are {cutoff} and {skin}.")
    if (cutoff + skin > 10 * np.diff(ends)[wraps]).any():
        raise ValueError(
            f"cutoff {cutoff} spans ten images of the periodic box {box!r}: are the units the same?"
        )
    low, high = map(tuple, ends.T.tolist())
    return cloud.Space(low, high, tuple(wraps.tolist()), cutoff, skin)
