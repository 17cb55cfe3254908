// `fp8_quantize` into E4M3, for whole groups of channels. A thread has eight, and a group lies in one warp.
// If GATED, what is quantized is an expert's activation of `x`.
#include "channel_run.cuh"
#include "fp8_cell.cuh"
#include "gating.cuh"
#include "overlap.cuh"

extern "C" __global__ void fp8_groups(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.columns);
    overlap_launches();
    float x[8] = {}, amax = 0.0f;
    if (run.row < args.rows) GATED ? read_gated(x, args.gating, args.x, run) : run.read(x, args.x);
#pragma unroll
    for (float value : x) amax = fmaxf(amax, fabsf(value));
    for (int step = args.cell_columns / 16; step > 0; step /= 2) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, step));
    if (run.row >= args.rows) return;

    const float scale = scale_of_cell(args, amax);
    if (run.first % args.cell_columns == 0) store(scale, args.scale, run.row, run.first / args.cell_columns);
#pragma unroll
    for (float& value : x) value = scaled_and_clamped(args, value, scale);
    const auto four = [&](int at) { return e4m3_pair(x[at], x[at + 1]) | e4m3_pair(x[at + 2], x[at + 3]) << 16; };
    *(uint2*)address(args.q, run.row, run.first) = {four(0), four(4)};
}
