// Adds up a token's slots, for eight channels. A slot without an expert was never written.
#include "channel_run.cuh"
#include "overlap.cuh"

// The slots that a thread starts to load before it uses the first.
constexpr int BATCH = 4;

extern "C" __global__ void moe_sum(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.width);
    overlap_launches();
    const int token = run.row;
    if (token >= args.rows) return;
    float sums[8] = {};
    const auto add = [&](int choice, const float (&x)[8]) {
        const bool has_expert = load_index(args.topk_ids, token, choice) >= 0;
#pragma unroll
        for (int at = 0; at < 8; ++at) sums[at] += has_expert ? x[at] : 0.0f;
    };
    float x[8];
    int choice = 0;
    for (; run.width % 8 == 0 && args.from.dtype != F32 && choice + BATCH <= args.top_k; choice += BATCH) {
        uint4 pieces[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) pieces[i] = *(const uint4*)address(args.from, token * args.top_k + choice + i, run.first);
#pragma unroll
        for (int i = 0; i < BATCH; ++i) ChannelRun::widen(x, pieces[i], args.from.dtype), add(choice + i, x);
    }
#pragma unroll 1
    for (; choice < args.top_k; ++choice) {
        ChannelRun{token * args.top_k + choice, run.first, run.width}.read(x, args.from);
        add(choice, x);
    }
    run.write(sums, args.to);
}
