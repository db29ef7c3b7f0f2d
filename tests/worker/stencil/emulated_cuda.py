"""Runs CUDA kernels on the CPU, with a coroutine for each thread, to test their logic without a GPU."""

import ctypes
import functools
import subprocess
import tempfile

import torch

RUNTIME = """
#include <math.h>
#include <ucontext.h>
#define __device__ static
#define __forceinline__ inline
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
static struct { unsigned x; } threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, threads[1024];
static char stacks[1024][1 << 16];
// What a thread waits for: 0 nothing, 1 its warp, 2 its block. 3 is finished.
static int waits[1024];
static void wait_for(int what) { waits[threadIdx.x] = what; swapcontext(&threads[threadIdx.x], &scheduler); }
static void __syncthreads() { wait_for(2); }
template <class T> static T __shfl_sync(unsigned, T own, int lane) {
    static T shown[2][1024];
    static int turns[1024];
    const int turn = turns[threadIdx.x] ^= 1;
    shown[turn][threadIdx.x] = own;
    wait_for(1);
    return shown[turn][threadIdx.x / 32 * 32 + lane];
}
"""

# Each warp runs as far ahead as it may, so a missing barrier gives wrong values.
LAUNCH = """
static const Arguments *arguments;
static const real *numbers;
static void start() { KERNEL(*arguments, numbers); waits[threadIdx.x] = 3; }
extern "C" void launch(int blocks, int count, const Arguments *a, const real *scalars) {
    arguments = a, numbers = scalars, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
            ucontext_t *thread = &threads[threadIdx.x];
            if (!COOPERATES) { start(); continue; }
            getcontext(thread);
            thread->uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]}, thread->uc_link = &scheduler;
            makecontext(thread, start, 0);
            waits[threadIdx.x] = 0;
        }
        while (waits[0] != 3)
            for (int warp = 0; warp < count; warp += 32)
                do for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++)
                    swapcontext(&scheduler, &threads[threadIdx.x]);
                while (waits[warp] == 1);
    }
}
"""


@functools.cache
class EmulatedKernel:
    """Stands in for onemesh.worker.codegen.nvrtc.CudaKernel."""

    def __init__(self, source, name, device):
        with tempfile.TemporaryDirectory() as folder:
            flags = [
                "-ffp-contract=off",
                "-Wl,-Bsymbolic",
                f"-DKERNEL={name}",
                f"-DCOOPERATES={int(name == 'stream')}",
            ]
            command = ["c++", "-w", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", f"{folder}/kernel.so"]
            subprocess.run(command, input=RUNTIME + source + LAUNCH, text=True, check=True)
            # PyDLL keeps the GIL, so that launches from several threads take turns.
            self.launch = ctypes.PyDLL(f"{folder}/kernel.so").launch

    def bind(self, blocks, threads, arguments, scalars: torch.Tensor):
        return lambda: self.launch(*blocks, *threads, arguments, ctypes.c_void_p(scalars.data_ptr()))
