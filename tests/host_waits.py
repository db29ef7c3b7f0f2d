"""Counts the times that a mesh's workers wait for their GPUs, by torch's own means, which the emulator has too."""

import contextlib
import os
import traceback
import warnings

import torch

import onemesh as om
from onemesh.runtime.worker import spmd


def _start(_):
    warnings.noted, warnings.usual = [], (warnings.showwarning, warnings.filters[:])

    def note(message, *args, **kwargs):
        files = [(frame.filename, frame.lineno) for frame in traceback.extract_stack()]
        # The function that ends the count is itself waited for.
        if "synchronizing" in str(message) and not any(file == spmd.__file__ for file, _ in files):
            warnings.noted.append(
                [f"{os.path.basename(file)}:{line}" for file, line in files if "onemesh" in file][-2:]
            )

    warnings.showwarning = note
    warnings.simplefilter("always")
    torch.cuda.set_sync_debug_mode("warn")


def _stop(_):
    torch.cuda.set_sync_debug_mode("default")
    warnings.showwarning, warnings.filters[:] = warnings.usual
    return [warnings.noted]


@contextlib.contextmanager
def host_waits(mesh):
    """A list that gets the place of each wait in the block, on any worker. Functions run on workers do not count."""
    waits, marker = [], om.zeros(1, device_mesh=mesh)
    om.synchronize()
    om.local_map(_start, None)(marker)
    try:
        yield waits
    finally:
        for worker in mesh.workers:
            waits += om.local_map(_stop, None)(om.zeros(1, device_mesh=om.DeviceMesh("cuda", [worker])))
