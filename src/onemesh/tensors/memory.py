"""What `data_ptr` and `untyped_storage` point to: a copy of the storage in this process.

Libraries such as safetensors compare these addresses to find tied weights, and then read the bytes there. So each
storage has one copy, at one address, which is made at the first such call and refreshed at those after a change.
"""

import weakref
from typing import NoReturn

import torch

from onemesh.tensors import transfers
from onemesh.tensors.storage import Storage, fully_reduced


class _ReadOnly(torch.UntypedStorage):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "This is a copy of an onemesh tensor's storage, so it is read-only: write to the tensor."
        )

    __setitem__ = copy_ = fill_ = resize_ = byteswap = share_memory_ = _refuse


class _Copy:
    """The storage tracks this as it does a view, and so clears `value` when it changes."""

    def __init__(self, nbytes: int) -> None:
        self.memory = _ReadOnly(nbytes, device="cpu")
        self.value: bool | None = None


_copies: weakref.WeakKeyDictionary[Storage, _Copy] = weakref.WeakKeyDictionary()


def local_copy(storage: Storage) -> torch.UntypedStorage:
    copy = _copies.get(storage) or _copies.setdefault(storage, _Copy(storage.value.spec.nbytes))
    if not copy.value:
        whole = transfers.fetch(fully_reduced(storage), lambda whole: whole).result()
        torch.UntypedStorage.copy_(copy.memory, whole.untyped_storage())
        copy.value = True
        storage.track(copy)  # type: ignore[arg-type]
    return copy.memory
