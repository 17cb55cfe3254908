// The gates of the delta rule and of the scan, and the scan's last steps.
#pragma once
#include "states.cuh"

// The values of `Gate`, and then the scan.
enum { LOG_GATE, SOFTPLUS_GATE, BOUNDED_GATE, SCAN_GATE };

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

__device__ inline float bias_of(const Args& args, int head, int channel) {
    return args.dt_bias.data ? load(args.dt_bias, head, channel) : 0.0f;
}

// β, or the scan's Δ.
__device__ inline float beta_of(const Args& args, int token, int head) {
    const float x = load(args.beta, token, head);
    if (args.gate != SCAN_GATE) return args.beta_scale * (args.squashes_beta ? sigmoid(x) : x);
    const float dt = x + bias_of(args, head, 0);
    return fminf(fmaxf(args.squashes_beta ? softplus(dt) : dt, args.least_step), args.largest_step);
}

// The logarithm of the decay. A gate by head has no stride along the channels.
__device__ inline float gamma_of(const Args& args, int token, int head, int channel) {
    if (args.gate == SCAN_GATE) return load(args.a, head) * beta_of(args, token, head);
    const float g = load(args.g, token, head, channel);
    if (args.gate == LOG_GATE) return g;
    const float rate = expf(load(args.a, head)), x = g + bias_of(args, head, channel);
    return args.gate == SOFTPLUS_GATE ? -rate * softplus(x) : args.gate_lower_bound * sigmoid(rate * x);
}

// What a query or a key with this sum of squares is multiplied by.
__device__ inline float norm_factor(const Args& args, float squares) {
    return args.normalises ? 1.0f / sqrtf(squares + args.eps) : 1.0f;
}

__device__ inline float skipped_and_gated(const Args& args, float y, float x, int token, int head, int channel) {
    if (args.d.data) y += load(args.d, head, channel) * x;
    if (!args.z.data) return y;
    const float z = load(args.z, token, head, channel);
    return y * (z * sigmoid(z));
}
