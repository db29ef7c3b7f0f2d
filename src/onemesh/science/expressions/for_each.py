"""Runs a few lines of C for each `i` in a range: on a CPU's threads, or as a GPU kernel."""

import ctypes
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from onemesh import devices
from onemesh.devices.kernel_cache import load_c
from onemesh.devices.nvrtc import load_cuda

C_TYPES = {
    torch.bool: "unsigned char",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "float _Complex",
    torch.complex128: "double _Complex",
}
_THREADS = 256
_MOST_BLOCKS = 2048


def bind(
    body: str, count: int, arrays: Mapping[str, Tensor], sums: Tensor | None = None, prelude: str = ""
) -> Callable[[], None]:
    """A call that runs `body` for i in [0, count), and may be repeated.

    `arrays` are contiguous tensors that do not overlap; the body knows them by name, and by flat index.
    What it adds to the doubles `sum0`, `sum1`... is totalled into the float64 tensor `sums`.
    """
    tensors, width = list(arrays.values()), 0 if sums is None else sums.numel()
    device, dtypes = tensors[0].device, {name: tensor.dtype for name, tensor in arrays.items()}
    if devices.get(device).is_host:
        function = load_c(c_source(body, dtypes, width, prelude)).loop
        # Waking other threads costs more than a short loop does.
        threads = torch.get_num_threads() if count >= (8192 if "for (" not in body else 1024) else 1
        pointers = [ctypes.c_void_p(None if t is None else t.data_ptr()) for t in (sums, *tensors)]
        arguments = (ctypes.c_longlong(count), threads, *pointers)
        return lambda kept=(sums, tensors): function(*arguments)  # type: ignore[misc]
    blocks = min(max(-(-count // _THREADS), 1), _MOST_BLOCKS)
    partial = torch.empty((width, blocks), dtype=torch.float64, device=device)
    kernel = load_cuda(cuda_source(body, dtypes, width, prelude), "loop", device)
    launch = kernel.bind([blocks], [_THREADS], ctypes.c_longlong(count), partial, *tensors)

    def run(kept: list[Tensor] = tensors) -> None:
        launch()
        if sums is not None:  # Not by atomics, whose order would change the rounding from run to run.
            torch.sum(partial, 1, out=sums)

    return run


def c_source(body: str, dtypes: Mapping[str, torch.dtype], width: int, prelude: str) -> str:
    sums = [f"sum{k}" for k in range(width)]
    clauses = f"reduction(+: {', '.join(sums)})" if sums else ""
    simd = "" if "for (" in body else "simd"
    return f"""#include <math.h>
#define SIMD(clauses) _Pragma(clauses)
#define LOWEST_BIT(word) __builtin_ctzll(word)
{prelude}
void loop(long long count, int threads, double *sums, {_parameters(dtypes)}) {{
    {" ".join(f"double {name} = 0;" for name in sums)}
    #pragma omp parallel for {simd} num_threads(threads) schedule(static) {clauses}
    for (long long i = 0; i < count; i++) {{
        {body}
    }}
    {" ".join(f"sums[{k}] = {name};" for k, name in enumerate(sums))}
}}
"""


def cuda_source(body: str, dtypes: Mapping[str, torch.dtype], width: int, prelude: str) -> str:
    return f"""#define SIMD(clauses)
#define LOWEST_BIT(word) (__ffsll(word) - 1)
{prelude}
__device__ void total(double sum, double *out) {{
    __shared__ double of_warp[{_THREADS // 32}];
    for (int gap = 16; gap; gap /= 2) sum += __shfl_down_sync(0xffffffff, sum, gap);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {{
        for (int warp = 1; warp < {_THREADS // 32}; warp++) sum += of_warp[warp];
        *out = sum;
    }}
    __syncthreads();
}}

extern "C" __global__ void loop(long long count, double *sums, {_parameters(dtypes)}) {{
    {" ".join(f"double sum{k} = 0;" for k in range(width))}
    for (long long i = blockIdx.x * {_THREADS} + threadIdx.x; i < count; i += gridDim.x * {_THREADS}) {{
        {body}
    }}
    {" ".join(f"total(sum{k}, sums + {k} * gridDim.x + blockIdx.x);" for k in range(width))}
}}
"""


def _parameters(dtypes: Mapping[str, torch.dtype]) -> str:
    return ", ".join(f"{C_TYPES[dtype]} *__restrict__ {name}" for name, dtype in dtypes.items())
