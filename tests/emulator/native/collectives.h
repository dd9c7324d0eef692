// Block barriers and warp collectives. The last thread to arrive works out all the results.
#pragma once

namespace emu {

int barrier(Barrier kind, int predicate, int line) {
    auto& state = launch.barrier;
    if (state.arrived && state.line != line)
        fail(__builtin_return_address(0),
             "divergent barrier: threads wait at the __syncthreads on lines %d and %d", state.line,
             line);
    state.line = line;
    state.votes += predicate != 0;
    if (++state.arrived == launch.num_threads) {
        state = {0, 0, 0, state.votes};
        wake_block();
    }
    run_next();
    if (kind == Barrier::count) return state.result;
    return kind == Barrier::any ? state.result != 0 : state.result == launch.num_threads;
}

static int source_lane(const Thread& thread, int lane) {
    int first = lane & -thread.width, last = first + thread.width - 1;
    int operand = thread.operand & 31;
    switch (thread.kind) {
        case Collective::shuffle_up: return lane - operand < first ? lane : lane - operand;
        case Collective::shuffle_down: return lane + operand > last ? lane : lane + operand;
        case Collective::shuffle_xor: return (lane ^ operand) > last ? lane : lane ^ operand;
        default: return first + (operand & (thread.width - 1));
    }
}

template <class Function> inline void for_lanes(unsigned lanes, Function function) {
    for (; lanes; lanes &= lanes - 1) function(__builtin_ctz(lanes));
}

static u64 fold(Collective kind, const Thread* lanes, unsigned group) {
    long long total = kind == Collective::min ? INT64_MAX : kind == Collective::max ? INT64_MIN : 0;
    for_lanes(group, [&](int lane) {
        long long value = lanes[lane].value;
        switch (kind) {
            case Collective::ballot: total |= value << lane; break;
            case Collective::min: total = std::min(total, value); break;
            case Collective::max: total = std::max(total, value); break;
            case Collective::bit_or: total |= value; break;
            default: total += value;
        }
    });
    return total;
}

// Completes the call that `lane` waits in, if every lane that it names has made it or has exited.
static void try_complete(int warp, int lane) {
    Thread* lanes = launch.threads + warp * 32;
    Collective kind = lanes[lane].kind;
    unsigned mask = lanes[lane].mask, group = mask & launch.warps[warp].alive;
    if (group & ~launch.warps[warp].waiting) return;
    bool agreed = true;
    for_lanes(group, [&](int i) { agreed &= lanes[i].kind == kind && lanes[i].mask == mask; });
    if (!agreed) return;

    if (kind == Collective::sync) {
        order_lanes(warp, mask);
    } else if (kind == Collective::match) {
        for (unsigned rest = group, equal; rest; rest &= ~equal) {
            u64 value = lanes[__builtin_ctz(rest)].value;
            equal = 0;
            for_lanes(rest, [&](int i) { equal |= unsigned(lanes[i].value == value) << i; });
            for_lanes(equal, [&](int i) { lanes[i].result = equal; });
        }
    } else if (kind >= Collective::shuffle && kind <= Collective::shuffle_xor) {
        for_lanes(group, [&](int i) {
            int source = source_lane(lanes[i], i);
            if (!(group >> source & 1))
                fail(nullptr, "bad warp mask 0x%08x: lane %d reads lane %d, which takes no part",
                     mask, i, source);
            lanes[i].result = lanes[source].value;
        });
    } else {
        u64 total = fold(kind, lanes, group);
        for_lanes(group, [&](int i) { lanes[i].result = total; });
    }
    launch.warps[warp].waiting &= ~group;
    wake_lanes(warp, group);
}

static void complete_collectives(int warp) {
    for_lanes(launch.warps[warp].waiting, [&](int lane) {
        if (launch.warps[warp].waiting >> lane & 1) try_complete(warp, lane);
    });
}

u64 collective(Collective kind, unsigned mask, u64 value, int operand, int width) {
    int warp = launch.current / 32, lane = launch.current % 32;
    if (!(mask >> lane & 1))
        fail(__builtin_return_address(0), "bad warp mask 0x%08x: it leaves out the caller", mask);
    if (width < 1 || width > 32 || (width & (width - 1)))
        fail(__builtin_return_address(0), "shuffle width %d is no power of two up to 32", width);
    Thread& thread = launch.threads[launch.current];
    thread.kind = kind;
    thread.mask = mask;
    thread.value = value;
    thread.operand = operand;
    thread.width = width;
    launch.warps[warp].waiting |= 1u << lane;
    try_complete(warp, lane);
    run_next();
    return thread.result;
}

void trap() { fail(__builtin_return_address(0), "trap"); }

}  // namespace emu
