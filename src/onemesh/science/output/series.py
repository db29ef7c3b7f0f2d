"""`om.TimeSeries`: grids and particles for ParaView. Workers write their own pieces."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, ParseError, SubElement, indent, parse

import numpy as np
import torch
from numpy.typing import ArrayLike

from onemesh.checkpoint.piece_files import require_visible
from onemesh.errors import InputError
from onemesh.layout import blocks
from onemesh.layout.halos import Tiling
from onemesh.runtime.protocol.commands import PerRank
from onemesh.science.output import vtk_files
from onemesh.science.particles.particles import Particles
from onemesh.tensors import spmd
from onemesh.tensors.tensor import Tensor, layout_of


class TimeSeries:
    """A `.pvd` file, and a folder of that name beside it. Cell i of a grid has its centre at `origin + i * spacing`.

    It keeps the times that the file has already, up to the first that is written again.
    """

    def __init__(self, path: str | os.PathLike[str], spacing: ArrayLike = 1, origin: ArrayLike = 0) -> None:
        path = Path(path).expanduser().absolute()
        self._path = path if path.suffix == ".pvd" else path.with_name(f"{path.name}.pvd")
        self._folder = self._path.with_suffix("")
        self._spacing, self._origin = np.asarray(spacing, float), np.asarray(origin, float)
        if not (self._spacing > 0).all():
            raise ValueError(f"spacing must be positive, not {spacing!r}.")
        try:
            self._entries = (
                [x.attrib for x in parse(self._path).iter("DataSet")] if self._path.exists() else []
            )
        except ParseError as error:
            raise InputError(f"{self._path} is there already, but is no time series: {error}.") from None

    def write(self, time: float, /, **fields: torch.Tensor | Sequence[torch.Tensor] | Particles) -> None:
        """Each field is a grid, a tuple of grids that are a vector's components, or `Particles`. This waits."""
        if not (fields and math.isfinite(time := float(time))):
            raise ValueError(
                "write takes a finite time and some fields, as in series.write(0.5, pressure=p)."
            )
        entries = [entry for entry in self._entries if float(entry["timestep"]) < time]
        number = len({entry["timestep"] for entry in entries})
        grids = {name: _components(name, x) for name, x in fields.items() if not isinstance(x, Particles)}
        self._folder.mkdir(parents=True, exist_ok=True)
        files = {}
        with torch.no_grad():
            if grids:
                files["grid"] = self._write_grids(f"{number:06}-0", grids)
            for part, (name, x) in enumerate(fields.items(), 1):
                if isinstance(x, Particles):
                    files[name] = self._write_particles(f"{number:06}-{part}", x)
        for part, (name, file) in enumerate(files.items()):
            where = f"{self._folder.name}/{file}"
            entries.append({"timestep": repr(time), "part": str(part), "name": name, "file": where})
        root, collection = vtk_files.document("Collection")
        collection.extend([Element("DataSet", entry) for entry in entries])
        _replace(self._path, root)
        self._entries = entries

    def _write_grids(self, stem: str, grids: Mapping[str, list[torch.Tensor]]) -> str:
        parts = [x for components in grids.values() for x in components]
        shape, ndim = parts[0].shape, parts[0].ndim
        if any(x.shape != shape for x in parts) or not 1 <= ndim <= 3 or not parts[0].numel():
            shapes = {name: tuple(components[0].shape) for name, components in grids.items()}
            raise ValueError(
                f"The grids of a time need one shape, with 1 to 3 dimensions, but have {shapes}."
            )
        if not {self._spacing.shape, self._origin.shape} <= {(), (ndim,)}:
            raise ValueError(
                f"spacing and origin must each be one number, or one for each of the {ndim} axes."
            )
        spacing, corner = (
            np.broadcast_to(x, ndim).tolist() for x in (self._spacing, self._origin - self._spacing / 2)
        )
        geometry = {"Spacing": _three(spacing, 1), "Origin": _three(corner, 0)}
        first = next((x for x in parts if isinstance(x, Tensor)), None)
        if first is None:
            pieces, names = [blocks.whole(shape)], [f"{stem}-0.vti"]
            vtk_files.write_image(None, str(self._folder / names[0]), pieces[0], geometry, grids)
        else:
            layout = layout_of(first).reduced().ordered()
            pieces, owners = list(Tiling.of(layout).pieces), layout.owners()
            names = [
                f"{stem}-{r}.vti" if r in owners and blocks.volume(x) else "" for r, x in enumerate(pieces)
            ]
            paths = PerRank([str(self._folder / name) if name else None for name in names])
            placed = {name: [spmd.in_layout(x, layout) for x in own] for name, own in grids.items()}
            require_visible(layout.mesh, [str(self._folder)])
            spmd.collect(
                vtk_files.write_image, layout.mesh, paths, PerRank(pieces), geometry, placed
            ).result()
        whole = vtk_files.extent(blocks.whole(shape))
        root, image = vtk_files.document("PImageData", WholeExtent=whole, GhostLevel="0", **geometry)
        kinds = {name: (own[0].dtype, len(own)) for name, own in grids.items()}
        vtk_files.declare(SubElement(image, "PCellData"), "PDataArray", kinds)
        image.extend(
            [Element("Piece", Extent=vtk_files.extent(x), Source=n) for x, n in zip(pieces, names) if n]
        )
        return _replace(self._folder / f"{stem}.pvti", root)

    def _write_particles(self, stem: str, particles: Particles) -> str:
        mesh, stored = particles.device_mesh, {name: particles._stored(name) for name in particles}
        positions, numbering = stored.pop("positions"), particles._numbering
        fields = {
            name: numbering.placed(_storable(x).unsqueeze(-1).flatten(1))
            for name, x in ({"id": numbering.ids} | stored).items()
        }
        names = [f"{stem}-{rank}.vtp" for rank in range(mesh.size)]
        require_visible(mesh, [str(self._folder)])
        paths = PerRank([str(self._folder / name) for name in names])
        spmd.collect(vtk_files.write_points, mesh, paths, positions, fields).result()
        root, data = vtk_files.document("PPolyData", GhostLevel="0")
        kinds = {name: (x.dtype, x.shape[1]) for name, x in fields.items()}
        vtk_files.declare(SubElement(data, "PPointData"), "PDataArray", kinds)
        vtk_files.declare(SubElement(data, "PPoints"), "PDataArray", {"positions": (positions.dtype, 3)})
        data.extend([Element("Piece", Source=name) for name, count in zip(names, particles.counts) if count])
        return _replace(self._folder / f"{stem}.pvtp", root)


def _components(name: str, field: Any) -> list[torch.Tensor]:
    """A vector in a plane gets a third component, without which ParaView would not take it for one."""
    given = list(field) if isinstance(field, tuple | list) else [field]
    if not given or not all(isinstance(x, torch.Tensor | np.ndarray) for x in given):
        raise TypeError(
            f"{name} must be a tensor, a tuple of tensors or Particles, not {type(field).__name__}."
        )
    tensors = [x.detach() if isinstance(x, torch.Tensor) else torch.tensor(x.copy()) for x in given]
    tensors += [torch.zeros_like(tensors[0])] * (len(tensors) == 2)
    parts = [y for x in map(_storable, tensors) for y in (x.unbind(-1) if x.ndim > tensors[0].ndim else [x])]
    dtype = max((x.dtype for x in parts), key=lambda dtype: (dtype.is_floating_point, dtype.itemsize))
    return [x.to(dtype) for x in parts]


def _storable(x: torch.Tensor) -> torch.Tensor:
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x if x.dtype in vtk_files.TYPES else x.to(torch.uint8 if x.dtype == torch.bool else torch.float32)


def _three(values: Sequence[float], missing: float) -> str:
    return " ".join(map(repr, [*values, missing, missing][:3]))


def _replace(path: Path, root: Element) -> str:
    """ParaView may be reading it."""
    indent(root)
    ElementTree(root).write(draft := f"{path}.part", encoding="utf-8", xml_declaration=True)
    os.replace(draft, path)
    return path.name
