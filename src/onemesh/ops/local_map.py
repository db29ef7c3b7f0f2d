"""`local_map`: a user's function on each worker's own pieces.

`run_on_pieces` is the workers' side; the rest runs on the controller.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onemesh import devices
from onemesh.comm.communicator import Communicator
from onemesh.layout.layout import Layout, Split
from onemesh.layout.mesh import DeviceMesh, index_along
from onemesh.layout.placements import Placement
from onemesh.nested import leaves, mapped
from onemesh.runtime.protocol.functions import resolve, shipped
from onemesh.tensors import spmd, writes
from onemesh.tensors.data_dependent import Dense, described
from onemesh.tensors.seeding import draw_key
from onemesh.tensors.tensor import Tensor, layout_of, redistributed, shown_layout, uploaded
from onemesh.tensors.values import spec_of
from onemesh.torch_compat.internals import version

Placements = Sequence[Placement] | None


def run_on_pieces(
    comm: Communicator, function: bytes, key: int, args: Sequence[object], kwargs: dict[str, object]
) -> tuple[list[torch.Tensor | None], object]:
    """A user's function. The reply has its results' descriptions, the inputs it wrote to, and whether it drew."""
    inputs = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
    generators = [device.generator() for device in devices.in_use()]
    states = [generator.manual_seed(key + comm.rank).get_state() for generator in generators]
    before = list(map(version, inputs))
    result = resolve(function)(*args, **kwargs)
    devices.get(comm.device).synchronize()  # so that a kernel's fault is put down to this function
    kept, descriptions = described(result if isinstance(result, list | tuple) else [result], inputs)
    written = [place for place, tensor in enumerate(inputs) if version(tensor) != before[place]]
    drew = not all(generator.get_state().equal(state) for generator, state in zip(generators, states))
    return kept, (descriptions, written, drew)


def local_map(
    fn: Callable[..., object], out_placements: Placements | Sequence[Placements]
) -> Callable[..., Any]:
    """A function that runs `fn` on each worker's pieces of its tensors, and waits for the results' shapes.

    `out_placements` is a list of placements or, where `fn` returns several results, one such list for each.
    None stands for a result that is no tensor, which is taken from the first worker. `Partial` inputs are
    reduced first. Inside `fn`, `om.communicator()` has `rank`, `size` and the collectives.
    """
    if not callable(fn):
        raise TypeError(f"local_map takes a function, not {fn!r}.")
    if not isinstance(out_placements, list | tuple | None):
        raise TypeError(
            f"out_placements must be a list of placements, or a list of such lists, not {out_placements!r}."
        )
    single = out_placements is None or any(isinstance(entry, Placement) for entry in out_placements)
    wanted: list[Any] = [out_placements] if single else list(out_placements or ())

    @functools.wraps(fn, updated=())
    def run(*args: object, **kwargs: object) -> object:
        tensors = [leaf for leaf in leaves(args, kwargs) if isinstance(leaf, torch.Tensor)]
        first = next((tensor for tensor in tensors if isinstance(tensor, Tensor)), None)
        if first is None:
            raise TypeError(
                "A function from local_map needs an onemesh tensor among its arguments, to tell the mesh."
            )
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise RuntimeError(
                "local_map cannot carry a gradient: detach the inputs, or call it under torch.no_grad()."
            )
        mesh = first.device_mesh
        for placements in filter(None, wanted):
            Layout.of(mesh, (1,) * 64, placements)
        placed = {id(tensor): _placed(tensor, first) for tensor in tensors}
        local_args, local_kwargs = mapped((args, kwargs), lambda leaf: placed.get(id(leaf), leaf))
        name = getattr(fn, "__name__", "local_map")
        # Each rank's generator is seeded from ours, which moves on only if `fn` draws a number.
        key = draw_key(torch.default_generator.clone_state())
        kept, replies = spmd.keep_and_collect(
            run_on_pieces, mesh, shipped(fn), key, local_args, local_kwargs, name=name, checked=True
        )
        descriptions, written, drew = zip(*replies)
        if any(drew):
            draw_key()
        for place in set().union(*written):
            _carry_write(tensors[place], placed[id(tensors[place])])
        results = _results(name, kept, descriptions, wanted, mesh)
        return results[0] if single else tuple(results)

    return run


def _placed(tensor: torch.Tensor, first: Tensor) -> Tensor:
    mesh, spec = first.device_mesh, first._node.current().spec
    if not isinstance(tensor, Tensor):
        return uploaded(tensor, spec.pool, Layout.replicated(mesh, tensor.shape))
    shown = shown_layout(tensor)
    if shown.mesh is not mesh or shown is not layout_of(tensor):
        tensor = redistributed(tensor, shown.on(mesh))
    return spmd.boxed(tensor)


def _carry_write(tensor: torch.Tensor, placed: Tensor) -> None:
    writes.finish([placed._node])
    if placed is tensor:
        torch.autograd.graph.increment_version(tensor)
    else:
        with torch.no_grad():
            tensor.copy_(placed)


def _results(
    name: str, kept: spmd.Resident, replies: Sequence[Any], wanted: list[Placements], mesh: DeviceMesh
) -> list[object]:
    for rank, descriptions in enumerate(replies):
        if len(descriptions) != len(wanted):
            raise ValueError(
                f"{name} gave {len(descriptions)} results on rank {rank}, but out_placements is for {len(wanted)}."
            )
    specs = []
    for descriptions, placements in zip(zip(*replies), wanted):
        if any(isinstance(description, Dense) != (placements is not None) for description in descriptions):
            raise ValueError(
                f"{name} must give a tensor on every rank where out_placements has placements, and nowhere else."
            )
        if placements is not None:
            shapes, _, dtypes = zip(*descriptions)
            if len(set(dtypes)) > 1:
                raise ValueError(f"{name} gave different dtypes on different ranks: {list(dtypes)}.")
            specs.append(spec_of(kept.pool, _layout(name, mesh, shapes, placements), dtypes[0]))
    tensors = iter(spmd.adopt(kept, specs))
    return [value if where is None else next(tensors) for value, where in zip(replies[0], wanted)]


def _layout(
    name: str, mesh: DeviceMesh, shapes: Sequence[tuple[int, ...]], placements: Sequence[Placement]
) -> Layout:
    """The layout in which the pieces lie side by side, in rank order."""
    layout = Layout.of(mesh, shapes[0], placements)
    if len(set(map(len, shapes))) == 1:
        for dim, split in enumerate(layout.splits):
            sizes = {index_along(mesh, rank, split.axes): shape[dim] for rank, shape in enumerate(shapes)}
            layout = layout.with_split(dim, Split.of_lengths(split.axes, (sizes[i] for i in sorted(sizes))))
    if layout.local_shapes != tuple(shapes):
        raise ValueError(
            f"{name} gave pieces of shapes {list(shapes)}, which do not fit together as {list(placements)}."
        )
    return layout
