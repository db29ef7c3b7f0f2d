// What CUDA C needs in order to run on a CPU. Each thread of a block is a coroutine, and each warp runs as far ahead
// as it may, so a missing barrier gives wrong values. driver.cpp puts this before a kernel's source.
#undef _FORTIFY_SOURCE  // which forbids a jump to another stack
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

#define __CUDACC__
#define __device__ static
#define __forceinline__ inline
#define __global__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(threads)
// Only the kernel's own reads and writes are reported to driver.cpp.
#define UNWATCHED __attribute__((no_sanitize("thread")))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace emulated {

enum State { RUNNING, WAITING_FOR_WARP, WAITING_FOR_BLOCK, FINISHED };
constexpr unsigned WARP = 32, MOST_THREADS = 1024;

static jmp_buf scheduler, threads[MOST_THREADS];
static char stacks[MOST_THREADS][(1 << 16) + 64];  // not a power of two apart, which would thrash the cache
static State states[MOST_THREADS];
static unsigned started;
static void **parameters;
static void (*body)();

// `swapcontext` would make two system calls each time.
UNWATCHED __attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

UNWATCHED static void pause(State state) {
    states[threadIdx.x] = state;
    jump(threads[threadIdx.x], scheduler);
}

// A coroutine lives on, as the thread of its number in every block.
UNWATCHED static void serve() {
    for (;;) pause(FINISHED), body();
}

UNWATCHED static void start_thread() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, serve, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

UNWATCHED static void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; thread++) states[thread] = RUNNING;
    for (bool waiting = true; std::exchange(waiting, false);)
        for (unsigned first = 0; first < blockDim.x; first += WARP)
            for (bool shuffling = true; std::exchange(shuffling, false);)
                for (threadIdx.x = first; threadIdx.x < first + WARP && threadIdx.x < blockDim.x; threadIdx.x++) {
                    if (states[threadIdx.x] != FINISHED) jump(scheduler, threads[threadIdx.x]);
                    shuffling |= states[threadIdx.x] == WAITING_FOR_WARP;
                    waiting |= states[threadIdx.x] == WAITING_FOR_BLOCK;
                }
}

UNWATCHED static void launch(void (*kernel)(), unsigned blocks, unsigned count, void **given) {
    body = kernel, parameters = given, gridDim.x = blocks, blockDim.x = count;
    for (; started < count; started++) threadIdx.x = started, start_thread();
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) run_block();
}

template <class... Arguments> UNWATCHED static void call(void (*kernel)(Arguments...)) {
    [&]<size_t... places>(std::index_sequence<places...>) {
        kernel(*(Arguments *)parameters[places]...);
    }(std::index_sequence_for<Arguments...>{});
}

}  // namespace emulated

#define LAUNCHER(kernel)                                                                    \
    extern "C" void launch_##kernel(unsigned blocks, unsigned threads, void **parameters) { \
        emulated::launch([] { emulated::call(kernel); }, blocks, threads, parameters);      \
    }

static void __syncthreads() { emulated::pause(emulated::WAITING_FOR_BLOCK); }

template <class T> UNWATCHED static T __shfl_sync(unsigned, T own, int lane) {
    static T shown[2][emulated::MOST_THREADS];  // two, since a lane may show its next before the others have read
    static int turns[emulated::MOST_THREADS];
    const int turn = turns[threadIdx.x] ^= 1;
    shown[turn][threadIdx.x] = own;
    emulated::pause(emulated::WAITING_FOR_WARP);
    return shown[turn][threadIdx.x / emulated::WARP * emulated::WARP + lane];
}

static inline int __ffsll(long long word) { return __builtin_ffsll(word); }
template <class T> static T __shfl_down_sync(unsigned mask, T own, int gap) {
    const int lane = threadIdx.x % emulated::WARP;
    return __shfl_sync(mask, own, lane + gap < emulated::WARP ? lane + gap : lane);
}

static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}
