"""The options with which `scaling` and `report` describe a stencil on a grid."""

import argparse
import math
import re

from onemesh.cli.cluster_options import count
from onemesh.errors import InputError
from onemesh.science.stencil.decomposition.scaling import Problem

_ITEMSIZES = {"float32": 4, "float64": 8}
_WIDEST_HALO = 64


def add_grid_options(parser: argparse.ArgumentParser, default_shape: str) -> None:
    add = parser.add_argument
    add("--shape", type=_shape, help=f"of the grid, such as 512x512x512 (default: {default_shape})")
    add("--halo", type=count, default=1, metavar="CELLS", help="the stencil's radius (default: 1)")
    add("--dtype", choices=_ITEMSIZES, default="float64", help="default: float64")
    add("--periodic", action="store_true", help="the grid wraps round")
    add("--rate", type=_rate, metavar="GCELLS", help="a worker's billions of cells a second (default: 2)")


def read_problem(arguments: argparse.Namespace, default_shape: tuple[int, ...]) -> Problem:
    if arguments.halo > _WIDEST_HALO:
        raise InputError(f"--halo is {arguments.halo:,}, but can be at most {_WIDEST_HALO}")
    shape, itemsize = arguments.shape or default_shape, _ITEMSIZES[arguments.dtype]
    return Problem(shape, arguments.halo, itemsize, arguments.periodic, arguments.rate or Problem.rate)


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(map(count, re.split(r"\s*[xX×,]\s*", text.strip())))
    if len(sizes) > 3 or math.prod(sizes) > 1 << 50:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} must have 1 to 3 sizes, and at most 2^50 cells")
    return sizes


def _rate(text: str) -> float:
    try:
        if 1e-9 <= float(text) <= 1e9:
            return float(text) * 1e9
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text[:20]!r} is not a number from 1e-9 to 1e9")
