"""Puts the emulator in the place of `torch.cuda`, NCCL and Inductor's back end for GPUs."""

import contextlib
import ctypes
import types
import warnings

import torch

from . import CARDS, graphs, nccl, ops, sparse, streams
from .build import NVRTC_MAJOR
from .library import library, set_callbacks


def adapt(module):
    """site/sitecustomize.py calls this for each of these modules, once it has loaded."""
    {"torch": _torch, "_inductor": _inductor, "groups": _groups}[module.__name__.rpartition(".")[2]](module)


class _OnDevice(contextlib.ExitStack):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __enter__(self):
        self.enter_context(streams.holding(library.current_device(), streams.index_of(self._device)))


def _set_device(device):
    if streams.index_of(device) >= CARDS:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    library.current_device()[0] = streams.index_of(device)


def _properties(device=None):
    index = streams.index_of(device)
    place = {"pci_domain_id": 0, "pci_bus_id": index, "pci_device_id": 0}
    size = {"total_memory": 8 << 30, "major": 9, "minor": 0, "multi_processor_count": 132}
    return types.SimpleNamespace(name="emulated", uuid=f"emulated-{index}", **place, **size)


def _new_storage(kind, *args, device=None, **options):
    """torch's own constructor knows of CUDA only in a CUDA build."""
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(
        kind, *args, **options, **({} if device is None else {"device": device})
    )


def _returning(value):
    """A function of its own each time, since Dynamo tells torch's functions apart."""
    return lambda *args, **kwargs: value


def _torch(torch):
    library.install(CARDS)
    set_callbacks(streams.host_wait, streams.finish_transfers)
    ops.install()
    with warnings.catch_warnings(action="ignore"):  # that some of these replace a kernel
        from . import attention, normalization  # noqa: F401

    # Random ops run the CPU's kernels, which draw from the CPU's generator.
    answers = {"is_available": True, "is_initialized": True, "is_bf16_supported": True, "device_count": CARDS}
    answers |= {
        "get_device_capability": (9, 0),
        "get_device_name": "emulated",
        "mem_get_info": (8 << 30, 8 << 30),
    }
    answers |= dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved"], 0)
    answers |= dict.fromkeys(
        ["_lazy_init", "init", "empty_cache", "reset_peak_memory_stats", "manual_seed", "manual_seed_all"]
    )
    vars(torch.cuda).update({name: _returning(value) for name, value in answers.items()})
    for module in (torch.cuda, torch.cuda.random):
        module.get_rng_state = lambda device=None: torch.get_rng_state()
        module.get_rng_state_all = lambda: [torch.get_rng_state()] * CARDS
        module.set_rng_state, module.set_rng_state_all = _returning(None), _returning(None)
    vars(torch.cuda).update(
        current_device=lambda: streams.index_of(None),
        set_device=_set_device,
        device=_OnDevice,
        get_device_properties=_properties,
        default_generators=[torch.default_generator] * CARDS,
    )
    names = """Stream Event current_stream default_stream set_stream stream synchronize is_current_stream_capturing
        set_sync_debug_mode get_sync_debug_mode"""
    vars(torch.cuda).update({name: getattr(streams, name) for name in names.split()})
    vars(torch.cuda).update(
        CUDAGraph=graphs.CUDAGraph, graph=graphs.graph, graph_pool_handle=graphs.graph_pool_handle
    )

    def record_stream(tensor, stream):
        library.record_stream(ctypes.c_void_p(tensor._cdata), stream.cuda_stream)

    torch.Tensor.record_stream, torch.sparse_csr_tensor = record_stream, sparse.sparse_csr_tensor
    torch.UntypedStorage.__new__ = _new_storage
    torch.version.cuda = f"{NVRTC_MAJOR}.0"
    torch.distributed.ProcessGroupNCCL, torch.distributed.is_nccl_available = (
        nccl.ProcessGroupNCCL,
        _returning(True),
    )


def _inductor(inductor):
    """Triton needs a real GPU, so a graph of CUDA tensors runs as it was traced."""
    usual = inductor.compile

    def compile(graph, examples, options=None):
        return graph if any(tensor.is_cuda for tensor in examples) else usual(graph, examples, options)

    inductor.compile = compile


def _groups(groups):
    """torch's ProcessGroup takes only a back end that is written in C++, so the emulated one stands for both."""
    usual = groups.wrap_backend

    def wrap_backend(backend, *rest):
        return backend if isinstance(backend, nccl.ProcessGroupNCCL) else usual(backend, *rest)

    groups.wrap_backend = wrap_backend
