"""Compiles generated CUDA with NVRTC, and launches it on torch's current stream.

Through ctypes, because NVIDIA's `cuda-bindings` is not always there: torch 2.14 leaves it out on Python 3.15, and
so does the CPU build on which the tests emulate GPUs. It would save 16 lines, and under 1 µs a launch.
"""

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from onemesh.devices.kernel_cache import NoCompiler, cached

# No fused multiply-adds: each operation rounds alike in every kernel.
OPTIONS = ("--fmad=false", "--std=c++17")


def compile_cuda(source: str, architecture: int) -> Path:
    """A cubin for, say, architecture 90. This needs no GPU."""
    nvrtc = _nvrtc()
    major, minor = ctypes.c_int(), ctypes.c_int()
    nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{architecture}")]

    def build(path: Path) -> None:
        program = ctypes.c_void_p()

        def read(what: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
            content = ctypes.create_string_buffer(size.value)
            getattr(nvrtc, f"nvrtcGet{what}")(program, content)
            return content.raw

        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                raise NoCompiler(f"NVRTC failed: {read('ProgramLog').decode(errors='replace')[:500]}")
            path.write_bytes(read("CUBIN"))
        finally:
            nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    return cached(repr((source, options, major.value, minor.value)), ".cubin", build)


class CudaKernel:
    """An `extern "C" __global__` function. Arguments are tensors, passed as pointers, or ctypes values."""

    def __init__(self, source: str, name: str, device: torch.device) -> None:
        if torch.version.hip:
            raise NoCompiler("generated kernels need NVRTC, which ROCm does not have")
        major, minor = torch.cuda.get_device_capability(device)
        image = compile_cuda(source, 10 * major + minor).read_bytes()
        self._device, self._function, module = device, ctypes.c_void_p(), ctypes.c_void_p()
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # Makes the device's context current on this thread.
            _call_driver("cuModuleLoadData", ctypes.byref(module), image)
            _call_driver("cuModuleGetFunction", ctypes.byref(self._function), module, name.encode())

    def bind(self, blocks: Sequence[int], threads: Sequence[int], *arguments: Any) -> Callable[[], None]:
        """A launch that can be repeated cheaply. The caller keeps the tensors alive."""
        values = [ctypes.c_void_p(x.data_ptr()) if isinstance(x, torch.Tensor) else x for x in arguments]
        addresses = (ctypes.c_void_p * len(values))(*(ctypes.addressof(value) for value in values))
        sizes = (*(*blocks, 1, 1)[:3], *(*threads, 1, 1)[:3])

        def launch(values: object = values) -> None:  # The default keeps what `addresses` points to.
            stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
            _call_driver("cuLaunchKernel", self._function, *sizes, 0, stream, addresses, None)

        return launch

    def __call__(self, blocks: Sequence[int], threads: Sequence[int], *arguments: Any) -> None:
        self.bind(blocks, threads, *arguments)()


@functools.lru_cache(maxsize=256)
def load_cuda(source: str, name: str, device: torch.device) -> CudaKernel:
    return CudaKernel(source, name, device)


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    # A CUDA build of torch has loaded its own copy, or has one beside it among the installed packages.
    major = (torch.version.cuda or "").partition(".")[0]
    beside = [path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/libnvrtc.so.{major}*")]
    for name in (f"libnvrtc.so.{major}", *beside, ctypes.util.find_library("nvrtc") or "libnvrtc.so"):
        try:
            if isinstance(name, Path):
                for builtins in name.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(name))
        except OSError:
            continue
    raise NoCompiler("NVRTC (libnvrtc.so) was not found")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"{name} failed: {(message.value or b'unknown error').decode()}")
