"""What `data_ptr` and `untyped_storage` point to: a copy of the storage in this process.

Each storage has one address for life. Callers that are known only to compare addresses get it with nothing behind
it. Any other caller may read there at any later time, so the bytes are fetched. A large copy goes to a temporary
file that is mapped at the address: it takes no memory until it is read, and the system can take that back.
"""

import ctypes
import mmap
import sys
import tempfile
import weakref
from typing import NoReturn

import torch

from onemesh.tensors import transfers
from onemesh.tensors.storage import Storage, fully_reduced
from onemesh.torch_compat import addresses

# A smaller copy is not worth one of the 65,530 mappings that Linux allows a process.
_MAPPED_FROM = 1 << 16
_MAP_FIXED = 0x10

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_mmap.restype = ctypes.c_void_p

addresses.fetch_for_safetensors()


class _ReadOnly(torch.UntypedStorage):
    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "This is a copy of an onemesh tensor's storage, so it is read-only: write to the tensor."
        )

    __setitem__ = copy_ = fill_ = resize_ = byteswap = share_memory_ = _refuse


class _Copy:
    """The storage tracks this as it does a view, and so clears `value` when it changes."""

    def __init__(self, nbytes: int) -> None:
        self.value: bool | None = None
        if nbytes < _MAPPED_FROM:
            self.memory: torch.UntypedStorage = _ReadOnly(nbytes, device="cpu")
        else:
            pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
            self.memory = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
            self.memory.__class__ = _ReadOnly

    def fill(self, source: torch.UntypedStorage) -> None:
        if source.nbytes() < _MAPPED_FROM or not _map_copy(source, self.memory.data_ptr()):
            torch.UntypedStorage.copy_(self.memory, source)
        self.value = True


def _map_copy(source: torch.UntypedStorage, address: int) -> bool:
    """Write the bytes to a file with no name, and map that at `address`. False if the disk has no room."""
    size, access = source.nbytes(), mmap.PROT_READ | mmap.PROT_WRITE
    try:
        with tempfile.TemporaryFile() as file:
            file.write((ctypes.c_char * size).from_address(source.data_ptr()))
            file.flush()
            return _mmap(address, size, access, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0) == address
    except OSError:
        return False


_copies: weakref.WeakKeyDictionary[Storage, _Copy] = weakref.WeakKeyDictionary()


def local_copy(storage: Storage) -> torch.UntypedStorage:
    """For the methods of `Tensor` to call directly, since it looks at who called them."""
    copy = _copies.get(storage) or _copies.setdefault(storage, _Copy(storage.value.spec.nbytes))
    if not copy.value and not addresses.only_compares(sys._getframe(2)):
        copy.fill(transfers.fetch(fully_reduced(storage), lambda whole: whole).result().untyped_storage())
        storage.track(copy)  # type: ignore[arg-type]
    return copy.memory
