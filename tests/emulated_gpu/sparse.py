"""cuSPARSE's product of a matrix in compressed rows with a vector. There are no other sparse CUDA tensors."""

import torch

from .library import host_view, note_use
from .streams import finish_transfers

_usual = torch.sparse_csr_tensor


class _Csr:
    def __init__(self, arrays, size):
        self._arrays, self._size = arrays, size

    @classmethod
    def __torch_function__(cls, function, types, args, kwargs):
        assert function is torch.mv
        (matrix, x), product = args, kwargs["out"]
        finish_transfers()
        for tensor in (*matrix._arrays, x, product):
            note_use(tensor, tensor is product, b"cuSPARSE")
        on_host = _usual(*map(host_view, matrix._arrays), matrix._size, check_invariants=True)
        torch.mv(on_host, host_view(x), out=host_view(product))
        return product


def sparse_csr_tensor(starts, columns, values, size=None, **options):
    if torch.is_tensor(values) and values.is_cuda:
        return _Csr((starts, columns, values), size)
    return _usual(starts, columns, values, size, **options)
