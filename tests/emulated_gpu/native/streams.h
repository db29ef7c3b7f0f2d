// Streams as vector clocks, and device memory that remembers who used it last.
#pragma once
#include <cstddef>
#include <functional>
#include <utility>
#include <vector>

constexpr int STREAMS = 256;  // 0 is the default stream

// What only Python can do. Each returns non-zero if the caller is to raise.
struct Callbacks {
    int (*fault)(const char *what);
    int (*host_wait)(const char *op);
    int (*finish_transfers)();  // those that the current stream is ordered behind
};

extern "C" {
// clocks[a][b] is the last op of stream b that stream a is ordered behind. The last row is the host's.
extern long clocks[STREAMS + 1][STREAMS];
extern int cards, transfers_in_flight, device_asserted;
extern Callbacks callbacks;
int *current_device();
int *current_stream();
}

using Run = std::pair<const char *, const char *>;
using Runs = std::vector<Run>;  // in rising order

// One op's use of memory. `runs` is empty where it uses all of `bounds`, and is called only if bounds collide.
struct Use {
    Run bounds;
    std::function<Runs()> runs;
    bool writes;
    const char *op;
};

void allocated(const void *memory, size_t size);
void freed(const void *memory);
// The allocation that holds an address, or two null pointers.
Run allocation_at(const void *address);
// Note a use on the current stream, and report it if it races with another stream's.
void used(Use use);
// As `Tensor.record_stream`.
void kept_for(const void *memory, int stream);
// Before any work is put on the current stream.
void catch_up();
