"""Builds the native library once for each version of its source and of torch."""

import fcntl
import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
NVRTC_MAJOR = 13


def is_possible():
    """A build for GPUs has kernels of its own where the emulator's must go."""
    libraries = Path(find_spec("torch").origin).parent / "lib"
    return not any((libraries / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip"))


def built():
    """The folder that has the library, under the names of NVIDIA's too, and the list of ops."""
    version = importlib.metadata.version("torch")
    if not is_possible():
        sys.exit(
            f"The emulator needs the CPU build of torch, but {version} has a GPU's kernels: see pytorch.org."
        )
    sources = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(NATIVE.iterdir())])
    name = hashlib.sha256(f"{version} {NATIVE} {sys.prefix}".encode() + sources).hexdigest()[:16]
    folder = NATIVE.parents[2] / "build" / "emulated_gpu" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            _build(folder)
            (folder / "done").touch()
    return folder


def _build(folder):
    torch, compiler = Path(find_spec("torch").origin).parent, os.environ.get("CXX", "g++")
    command = [
        compiler,
        "-std=c++20",
        "-O1",
        "-shared",
        "-fPIC",
        *NATIVE.glob("*.cpp"),
        "-o",
        folder / "lib.so",
    ]
    command += [f'-DCOMPILER="{compiler}"', f'-DKERNEL_HEADER="{NATIVE / "kernel.h"}"']
    command += [f"-I{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    compiling = subprocess.Popen(command)
    (folder / "ops.json").write_text(json.dumps(_cuda_ops()))
    if compiling.wait():
        sys.exit("The emulator could not be built.")
    for name in ("libcuda.so.1", f"libnvrtc.so.{NVRTC_MAJOR}"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to("lib.so")


def _cuda_ops():
    """The ops that have a CUDA kernel, by torch's own table, and whether each takes a CPU scalar among its tensors."""
    import torchgen.gen
    from torchgen.model import DeviceCheckType, DispatchKey

    tables = Path(torchgen.gen.__file__).parent / "packaged/ATen/native"
    parsed = torchgen.gen.parse_native_yaml(str(tables / "native_functions.yaml"), str(tables / "tags.yaml"))
    kernels = parsed.backend_indices[DispatchKey.CUDA].index
    unchecked = {
        op.func.name.name
        for op in parsed.native_functions
        if op.device_check == DeviceCheckType.NoCheck and "generated" not in op.tags
    }
    return {
        str(op.func.name): op.func.name.name in unchecked
        for op in parsed.native_functions
        if op.func.name in kernels or op.structured_delegate in kernels
    }
