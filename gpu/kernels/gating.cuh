// The activation between an expert's two products.
#pragma once
#include "channel_run.cuh"
#include "linear.cuh"
#include "sigmoid.cuh"

// The values of `ExpertActivation`.
constexpr int SILU = 0, GELU = 1, RELU2 = 3;

__device__ inline float activated(const Gating& gating, float g) {
    if (gating.activation == SILU) return g * sigmoid(gating.alpha * g);
    if (gating.activation == GELU) return g * (0.5f + 0.5f * erff(g * 0.70710678f));
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    return g * sigmoid(1.59576912f * g * (1.0f + 0.044715f * g * g));
}

__device__ inline float gated(const Gating& gating, float gate, float up, int dtype) {
    if (gating.activation == RELU2) return gate > 0.0f ? gate * gate : 0.0f;
    const float activation = activated(gating, fminf(gate, gating.limit));
    const float factor = fmaxf(fminf(up, gating.limit), -gating.limit) + gating.up_offset;
    return (gating.rounds ? round_to(activation, dtype) : activation) * factor;
}

// The results for a run of channels, from the first product's output.
__device__ inline void read_gated(float (&y)[8], const Gating& gating, const Tensor& from, const ChannelRun& run) {
    // The gates and then the ups, or eight pairs.
    float x[2][8] = {};
    const bool has_pairs = gating.interleaved && gating.activation != RELU2;
    (has_pairs ? ChannelRun{run.row, 2 * run.first, 2 * run.width} : run).read(x[0], from);
    if (gating.activation != RELU2) ChannelRun{run.row, has_pairs ? 2 * run.first + 8 : run.width + run.first, 2 * run.width}.read(x[1], from);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
        const float gate = has_pairs ? x[at / 4][at % 4 * 2] : x[0][at], up = has_pairs ? x[at / 4][at % 4 * 2 + 1] : x[1][at];
        y[at] = round_to(gated(gating, gate, up, from.dtype), gating.dtype);
    }
}
