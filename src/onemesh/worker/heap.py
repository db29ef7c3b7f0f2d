"""Keeps freed memory for the next op, as a GPU's allocator does, and gives it back when the worker is idle.

By default glibc maps each large tensor afresh, and the page faults cost more than many an op.
"""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "malloc_trim")


def keep_freed_memory() -> None:
    if _GLIBC:
        _libc.mallopt(_M_MMAP_MAX, 0)
        _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def give_back() -> None:
    if _GLIBC:
        _libc.malloc_trim(0)
