"""Builds the structures of the C kernels, all of whose members take 8 bytes, and holds what they point to."""

from collections.abc import Sequence

import numpy as np
import torch

from onemesh.science.stencil.scheme import Boundary, Side
from onemesh.science.stencil.worker.patches import Patch, as_zyx, flat_zyx

# A tensor stands for its address.
Word = int | torch.Tensor
# As patches.c numbers them. 1 is a constant.
_SIDE_CODES: dict[Side, int] = {"periodic": 0, "replicate": 2, "reflect": 3}


def boundary_words(boundary: Boundary) -> list[int]:
    """The kind of each side, and then its constant."""
    sides = flat_zyx(boundary, (0.0, 0.0))
    constants = np.array([0.0 if isinstance(side, str) else side for side in sides])
    return [*(_SIDE_CODES.get(side, 1) for side in sides), *constants.view(np.int64).tolist()]


class Words:
    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._pointers: list[tuple[np.ndarray, int, torch.Tensor]] = []

    def array(self, entries: Sequence[Word | Sequence[Word]]) -> int:
        words = [word for entry in entries for word in (entry if isinstance(entry, Sequence) else [entry])]
        array = np.array([0 if isinstance(word, torch.Tensor) else word for word in words], dtype=np.int64)
        self._arrays.append(array)
        self._pointers += [(array, at, x) for at, x in enumerate(words) if isinstance(x, torch.Tensor)]
        return array.ctypes.data

    def locate(self) -> None:
        """Fill in where the tensors are now."""
        for array, at, tensor in self._pointers:
            array[at] = tensor.data_ptr()

    def relative_to(self, grids: Sequence[torch.Tensor]) -> list[list[int]]:
        """An `Address` of step.c for each pointer into one of the grids, which it then lets go of."""
        places = {grid.data_ptr(): place for place, grid in enumerate(grids)}
        pointers, self._pointers, addresses = self._pointers, [], []
        for array, at, tensor in pointers:
            if (base := tensor.untyped_storage().data_ptr()) in places:
                addresses.append([array.ctypes.data + 8 * at, places[base], tensor.data_ptr() - base])
            else:
                self._pointers.append((array, at, tensor))
        return addresses

    def patch(self, patch: Patch) -> list[Word]:
        strides = as_zyx(patch.data.stride(), 0)
        return [patch.data, *flat_zyx(patch.block, (0, 1)), *strides[:2]]
