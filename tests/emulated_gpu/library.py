"""The native library, and the log of faults."""

import ctypes
import os
import traceback
from pathlib import Path

import numpy as np
import torch

from . import BUILD, FAULTS

FOLDER = Path(os.environ[BUILD])
STREAMS = 256

# Global, so that compiled kernels find its hooks.
library = ctypes.PyDLL(str(FOLDER / "lib.so"), ctypes.RTLD_GLOBAL)
library.current_device.restype = library.current_stream.restype = ctypes.POINTER(ctypes.c_int)
clocks = np.ctypeslib.as_array((ctypes.c_long * STREAMS * (STREAMS + 1)).in_dll(library, "clocks"))
transfers_in_flight = ctypes.c_int.in_dll(library, "transfers_in_flight")
device_asserted = ctypes.c_int.in_dll(library, "device_asserted")


def set_callbacks(host_wait, finish_transfers):
    """See `Callbacks` in native/streams.h."""
    about = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)
    callbacks = (
        about(lambda what: report(what.decode()) or 0),
        about(lambda op: host_wait(op.decode())),
        ctypes.CFUNCTYPE(ctypes.c_int)(lambda: finish_transfers() or 0),
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callbacks))  # Tensors are freed until the process ends.
    (ctypes.c_void_p * 3).in_dll(library, "callbacks")[:] = [
        ctypes.cast(c, ctypes.c_void_p) for c in callbacks
    ]


def report(fault):
    """Note something that a real GPU would get wrong in silence, or hang on. It makes the run fail at its end."""
    frames = [
        frame for frame in traceback.extract_stack() if Path(frame.filename).parent != Path(__file__).parent
    ]
    sites = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in reversed(frames[-4:])]
    with open(os.environ[FAULTS], "a") as log:
        log.write(f"{fault}, at {' < '.join(sites)}\n")


def note_use(tensor, writes, op):
    """`op` is a literal of bytes, since the library keeps the pointer."""
    assert tensor.is_cuda, f"{op.decode()} was given memory of the host"
    library.use_tensor(ctypes.c_void_p(tensor._cdata), writes, op)


def host_view(tensor):
    """A contiguous CUDA tensor's memory as a flat CPU tensor. It does not keep the memory alive."""
    if not tensor.numel():
        return torch.empty(0, dtype=tensor.dtype, device="cpu")
    return torch.frombuffer(
        (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), dtype=tensor.dtype
    )
