#include "streams.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <string>

extern "C" {
long clocks[STREAMS + 1][STREAMS];
int cards, transfers_in_flight, device_asserted;
Callbacks callbacks;
int *current_device() { static thread_local int device; return &device; }
int *current_stream() { static thread_local int stream; return &stream; }
}

namespace {

constexpr size_t MOST_USES = 128;  // of one allocation that are remembered

struct Past : Use { int stream; long time; };
struct Allocation { const char *end; int stream; std::vector<Past> uses; std::set<int> kept_for; };

// Never destroyed: tensors are freed until the process ends.
auto &allocations = *new std::map<const char *, Allocation>;
auto &lock = *new std::mutex;
long *const host = clocks[STREAMS];

auto find(const void *address) {
    auto after = allocations.upper_bound((const char *)address);
    return after != allocations.begin() && address < std::prev(after)->second.end ? std::prev(after) : allocations.end();
}

bool is_behind(int stream, const Past &use) {
    return stream == use.stream || std::max(clocks[stream][use.stream], host[use.stream]) >= use.time;
}

bool overlap(const Use &a, const Use &b) {
    if (a.bounds.second <= b.bounds.first || b.bounds.second <= a.bounds.first) return false;
    const Runs these = a.runs ? a.runs() : Runs{a.bounds}, those = b.runs ? b.runs() : Runs{b.bounds};
    for (auto x = these.begin(), y = those.begin(); x != these.end() && y != those.end();)
        if (x->second <= y->first) x++;
        else if (y->second <= x->first) y++;
        else return true;
    return false;
}

bool covers(const Use &a, const Use &b) {
    return !a.runs && a.bounds.first <= b.bounds.first && b.bounds.second <= a.bounds.second && a.writes >= b.writes;
}

}  // namespace

void allocated(const void *memory, size_t size) {
    std::lock_guard held(lock);
    allocations[(const char *)memory] = {(const char *)memory + size, *current_stream()};
}

// torch's allocator hands freed memory to the next op on the stream that it was allocated on.
void freed(const void *memory) {
    const char *user = nullptr;
    {
        std::lock_guard held(lock);
        auto node = allocations.extract((const char *)memory);
        if (!node) return;
        for (const Past &use : node.mapped().uses)
            if (!is_behind(node.mapped().stream, use) && !node.mapped().kept_for.count(use.stream)) user = use.op;
    }
    if (user) callbacks.fault(("race: memory was freed while " + std::string(user) + " used it on another stream").c_str());
}

Run allocation_at(const void *address) {
    std::lock_guard held(lock);
    auto found = find(address);
    return found == allocations.end() ? Run{} : Run{found->first, found->second.end};
}

void used(Use use) {
    const int stream = *current_stream();
    const char *rival = nullptr;
    {
        std::lock_guard held(lock);
        auto found = find(use.bounds.first);
        if (found == allocations.end()) return;
        auto &uses = found->second.uses;
        std::erase_if(uses, [&](const Past &past) {
            if ((use.writes || past.writes) && !is_behind(stream, past) && overlap(use, past)) rival = past.op;
            return host[past.stream] >= past.time || (past.stream == stream && covers(use, past));
        });
        if (uses.size() == MOST_USES) uses.erase(uses.begin());
        uses.push_back({use, stream, ++clocks[stream][stream]});
    }
    if (rival) callbacks.fault(("race: " + std::string(use.op) + " does not wait for " + rival).c_str());
}

void kept_for(const void *memory, int stream) {
    std::lock_guard held(lock);
    if (auto found = find(memory); found != allocations.end()) found->second.kept_for.insert(stream);
}

void catch_up() {
    if (transfers_in_flight) callbacks.finish_transfers();
}
