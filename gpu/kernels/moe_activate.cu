// The step between an expert's two products, for eight channels of a slot.
#include "gating.cuh"
#include "overlap.cuh"

extern "C" __global__ void moe_activate(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.width);
    overlap_launches();
    if (run.row >= args.rows) return;
    float y[8];
    read_gated(y, args.gating, args.from, run);
    run.write(y, args.to);
}
