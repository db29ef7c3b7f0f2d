"""VTK's XML formats. Each worker writes a piece, with its arrays appended raw, and the controller lists the pieces."""

import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

import torch

from onemesh.comm.communicator import Communicator
from onemesh.layout.blocks import Block

TYPES = {
    **{torch.float32: "Float32", torch.float64: "Float64", torch.uint8: "UInt8", torch.int8: "Int8"},
    **{torch.int16: "Int16", torch.int32: "Int32", torch.int64: "Int64"},
}
# By name: the type, and the number of components.
Kinds = Mapping[str, tuple[torch.dtype, int]]


def document(kind: str, **attributes: str) -> tuple[Element, Element]:
    order = f"{sys.byteorder.title()}Endian"
    root = Element("VTKFile", type=kind, version="1.0", byte_order=order, header_type="UInt64")
    return root, SubElement(root, kind, attributes)


def extent(block: Block) -> str:
    return " ".join(f"{start} {stop}" for start, stop in (*block, (0, 0), (0, 0))[:3])


def declare(parent: Element, tag: str, kinds: Kinds) -> list[Element]:
    return [
        SubElement(parent, tag, type=TYPES[dtype], Name=name, NumberOfComponents=str(count))
        for name, (dtype, count) in kinds.items()
    ]


def write_image(
    comm: Communicator | None,
    path: str | None,
    block: Block,
    geometry: Mapping[str, str],
    fields: Mapping[str, Sequence[torch.Tensor]],
) -> None:
    """Each field is a list of components."""
    if path is not None:
        root, image = document("ImageData", WholeExtent=extent(block), **geometry)
        cells = SubElement(SubElement(image, "Piece", Extent=extent(block)), "CellData")
        # VTK's x changes fastest.
        rows = {
            name: torch.stack([x.permute(*reversed(range(x.ndim))) for x in parts], -1).view(-1, len(parts))
            for name, parts in fields.items()
        }
        _write(path, root, [(cells, rows)])


def write_points(
    comm: Communicator, path: str, positions: torch.Tensor, fields: Mapping[str, torch.Tensor]
) -> None:
    root, data = document("PolyData")
    count, places = str(len(positions)), torch.arange(len(positions) + 1, device="cpu")[:, None]
    piece = SubElement(data, "Piece", NumberOfPoints=count, NumberOfVerts=count)
    points = torch.nn.functional.pad(positions, (0, 3 - positions.shape[1]))
    sections = [
        (SubElement(piece, "PointData"), fields),
        (SubElement(piece, "Points"), {"positions": points}),
        (SubElement(piece, "Verts"), {"connectivity": places[:-1], "offsets": places[1:]}),
    ]
    _write(path, root, sections)


def _write(path: str, root: Element, sections: Sequence[tuple[Element, Mapping[str, torch.Tensor]]]) -> None:
    arrays, offset = [], 0
    for parent, named in sections:
        elements = declare(parent, "DataArray", {name: (x.dtype, x.shape[1]) for name, x in named.items()})
        for element, x in zip(elements, named.values()):
            element.attrib.update(format="appended", offset=str(offset))
            arrays.append(x)
            offset += 8 + x.nbytes
    with Path(path).open("wb") as file:
        file.write(tostring(root).removesuffix(b"</VTKFile>") + b'<AppendedData encoding="raw">_')
        for x in arrays:
            file.write(struct.pack("=Q", x.nbytes))
            x.cpu().contiguous().numpy().tofile(file)
        file.write(b"</AppendedData></VTKFile>\n")
