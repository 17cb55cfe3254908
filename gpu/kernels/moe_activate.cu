// The step between an expert's two products, for eight channels of a slot.
#include "channel_run.cuh"
#include "linear.cuh"
#include "overlap.cuh"
#include "sigmoid.cuh"

// The values of `ExpertActivation`.
constexpr int SILU = 0, GELU = 1, RELU2 = 3;

__device__ inline float activated(const Args& args, float g) {
    if (args.activation == SILU) return g * sigmoid(args.alpha * g);
    if (args.activation == GELU) return g * (0.5f + 0.5f * erff(g * 0.70710678f));
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    return g * sigmoid(1.59576912f * g * (1.0f + 0.044715f * g * g));
}

__device__ inline float gated(const Args& args, float gate, float up) {
    if (args.activation == RELU2) return gate > 0.0f ? gate * gate : 0.0f;
    const float activation = activated(args, fminf(gate, args.limit));
    const float factor = fmaxf(fminf(up, args.limit), -args.limit) + args.up_offset;
    return (args.rounds ? round_to(activation, args.from.dtype) : activation) * factor;
}

extern "C" __global__ void moe_activate(const __grid_constant__ Args args) {
    const ChannelRun run = ChannelRun::of_thread(args.width);
    overlap_launches();
    if (run.row >= args.rows) return;
    // The gates and then the ups, or eight pairs.
    float x[2][8] = {}, y[8];
    const bool has_pairs = args.interleaved && args.activation != RELU2;
    (has_pairs ? ChannelRun{run.row, 2 * run.first, 2 * run.width} : run).read(x[0], args.from);
    if (args.activation != RELU2) ChannelRun{run.row, has_pairs ? 2 * run.first + 8 : run.width + run.first, 2 * run.width}.read(x[1], args.from);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
        y[at] = gated(args, has_pairs ? x[at / 4][at % 4 * 2] : x[0][at], has_pairs ? x[at / 4][at % 4 * 2 + 1] : x[1][at]);
    }
    run.write(y, args.to);
}
