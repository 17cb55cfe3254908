// Adds up a token's slots, for eight channels. A slot without an expert was never written.
#include "channel_run.cuh"
#include "overlap.cuh"

// The slots that a thread starts to load before it uses the first.
constexpr int BATCH = 8;

// A bit for each slot of a batch that has an expert.
__device__ inline unsigned live_slots(const Args& args, int token, int first) {
    unsigned live = 0;
#pragma unroll
    for (int choice = first; choice < first + BATCH; ++choice) {
        if (choice < args.top_k && load_index(args.topk_ids, token, choice) >= 0) live |= 1 << choice - first;
    }
    return live;
}

extern "C" __global__ void moe_sum(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.width);
    const int token = run.row;
    // No earlier launch writes the ids, so they are read during the wait.
    unsigned live = token < args.rows ? live_slots(args, token, 0) : 0;
    overlap_launches();
    if (token >= args.rows) return;
    float sums[8] = {}, x[8];
    const auto add = [&] {
#pragma unroll
        for (int at = 0; at < 8; ++at) sums[at] += x[at];
    };
    for (int first = 0; first < args.top_k; first += BATCH) {
        const int slot = token * args.top_k + first;
        if (first > 0) live = live_slots(args, token, first);
        if (run.width % 8 == 0 && args.from.dtype != F32) {
            uint4 pieces[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                if (live >> i & 1) pieces[i] = *(const uint4*)address(args.from, slot + i, run.first);
            }
#pragma unroll
            for (const uint4& piece : pieces) ChannelRun::widen(x, piece, args.from.dtype), add();
        } else {
#pragma unroll 1
            for (int i = 0; i < BATCH; ++i) {
                if (live >> i & 1) ChannelRun{slot + i, run.first, run.width}.read(x, args.from), add();
            }
        }
    }
    run.write(sums, args.to);
}
