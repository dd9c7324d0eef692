// Finds races between the threads of a block, whatever order they happen to run in. Two accesses
// are ordered only by a __syncthreads, or by a __syncwarp that names both lanes; as CUDA documents,
// a shuffle or a vote orders no memory.
#pragma once

namespace emu {

constexpr int max_threads = 1024;
constexpr size_t max_shared_bytes = 49 << 10;  // kernel.py refuses more

enum Access { read, write, atomic };

// The threads that have touched a byte in one way and may still race with another.
struct Visitors {
    u64 time;
    unsigned lanes;
    short warp;
    short other_thread;  // one of another warp, or -1
};

struct WarpClock {
    u64 whole;         // the last __syncwarp of all lanes
    u64 pair[32][32];  // the last of fewer
};

static u64 now = 1, last_barrier;
static WarpClock warp_clocks[max_threads / 32];

inline void order_block() { last_barrier = ++now; }

static void order_lanes(int warp, unsigned mask) {
    WarpClock& clock = warp_clocks[warp];
    ++now;
    if (mask == ~0u) {
        clock.whole = now;
        return;
    }
    for (unsigned a = mask; a; a &= a - 1)
        for (unsigned b = mask; b; b &= b - 1) clock.pair[__builtin_ctz(a)][__builtin_ctz(b)] = now;
}

// A visitor that nothing orders before `thread`, or -1.
inline int unordered(const Visitors& seen, int thread) {
    if (seen.time < last_barrier) return -1;
    int warp = thread / 32, lane = thread % 32;
    if (seen.warp != warp) return seen.warp * 32 + __builtin_ctz(seen.lanes);
    if (seen.other_thread >= 0) return seen.other_thread;
    const WarpClock& clock = warp_clocks[warp];
    if (seen.time < clock.whole) return -1;
    for (unsigned rest = seen.lanes & ~(1u << lane); rest; rest &= rest - 1)
        if (seen.time >= clock.pair[lane][__builtin_ctz(rest)])
            return warp * 32 + __builtin_ctz(rest);
    return -1;
}

struct Race {
    int thread, access;
};
constexpr Race no_race{-1, 0};

using History = Visitors[3];  // by Access

inline Race visit(History& history, Access access, int thread, bool writes_conflict) {
    for (int earlier : {read, write, atomic}) {
        if (earlier == access && !(access == write && writes_conflict)) continue;
        int other = unordered(history[earlier], thread);
        if (other >= 0) return {other, earlier};
    }
    short warp = thread / 32;
    unsigned lane = 1u << thread % 32;
    Visitors& seen = history[access];
    int other = unordered(seen, thread);
    if (other < 0)
        seen = {now, lane, warp, -1};
    else if (seen.warp != warp)
        seen = {now, lane, warp, short(other)};
    else
        seen = {now, seen.lanes | lane, warp, seen.other_thread};
    return no_race;
}

inline Race visit_shared(size_t offset, size_t size, Access access, int thread) {
    static History histories[max_shared_bytes];
    for (size_t byte = offset; byte < offset + size; ++byte)
        if (Race race = visit(histories[byte], access, thread, true); race.thread >= 0) return race;
    return no_race;
}

// Global memory is followed by words, in a cache that may forget one and so miss a race. Two writes
// may collide, as they rightly do when a map that nobody checked names a row twice.
inline Race visit_global(uintptr_t address, size_t size, Access access, int thread) {
    static struct {
        uintptr_t address;
        History history;
    } cache[1 << 14];
    for (uintptr_t word = address; word < address + size; word += 4) {
        auto& entry = cache[(word / 4 + (word >> 16) * 2477) % std::size(cache)];
        if (entry.address != word) entry = {word, {}};
        if (Race race = visit(entry.history, access, thread, false); race.thread >= 0) return race;
    }
    return no_race;
}

}  // namespace emu
