"""Keeps freed memory for the next op, as a GPU's allocator does, within a bound.

By default glibc maps each large tensor afresh, and the page faults cost more than many an op.
"""

import ctypes
import mmap
import os

_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_MAX = 1, -1, -4
# Holes can pile up (see `launchers/local.py`). They are given back once they are this much of the peak in use.
_SPARE, _SPARE_BYTES = 0.5, 64 << 20


class _Usage(ctypes.Structure):
    _fields_ = (("_head", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("_tail", ctypes.c_size_t * 2))


_libc = ctypes.CDLL(None)
_GLIBC = hasattr(_libc, "mallinfo2")
if _GLIBC:
    _libc.mallinfo2.restype = _Usage


def _resident() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as file:
        _, resident, shared = file.read().split()[:3]
    return (int(resident) - int(shared)) * mmap.PAGESIZE


class Heap:
    def __init__(self) -> None:
        self._limit = self._most = 0
        if _GLIBC and os.path.exists("/proc/self/statm"):
            for option, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_MXFAST, 0)):
                _libc.mallopt(option, value)
            self._outside = _resident() - _libc.mallinfo2().in_use
            self._limit = _resident()

    def bound(self) -> None:
        if self._limit and (resident := _resident()) > self._limit:
            in_use = _libc.mallinfo2().in_use
            self._most = max(self._most, in_use)
            if resident > self._outside + self._most * (1 + _SPARE) + _SPARE_BYTES:
                give_back()
                resident = _resident()
                self._outside = max(self._outside, resident - in_use)
            self._limit = resident + _SPARE_BYTES // 2


def give_back() -> None:
    if _GLIBC:
        _libc.malloc_trim(0)
