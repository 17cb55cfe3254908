// Adds up a token's slots, for eight channels. A slot without an expert was never written.
#include "channel_run.cuh"
#include "overlap.cuh"

extern "C" __global__ void moe_sum(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.width);
    overlap_launches();
    const int token = run.row;
    if (token >= args.rows) return;
    float sums[8] = {};
#pragma unroll 1
    for (int choice = 0; choice < args.top_k; ++choice) {
        const bool has_expert = load_index(args.topk_ids, token, choice) >= 0;
        float x[8];
        ChannelRun{token * args.top_k + choice, run.first, run.width}.read(x, args.from);
#pragma unroll
        for (int at = 0; at < 8; ++at) sums[at] += has_expert ? x[at] : 0.0f;
    }
    run.write(sums, args.to);
}
