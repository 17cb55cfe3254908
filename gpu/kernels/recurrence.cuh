// The gates of the delta rule and of the scan, and the scan's last steps.
#pragma once
#include "states.cuh"

// The values of `Gate`, and then the scan.
enum { LOG_GATE, SOFTPLUS_GATE, BOUNDED_GATE, SCAN_GATE };

__device__ inline float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

__device__ inline float softplus(float x) { return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))); }

struct Gates {
    Fetched beta, g, a, bias;
};

__device__ inline Gates fetch_gates(const Args& args, int token, int head, int channel) {
    return {fetch(args.beta, true, token, head), fetch(args.g, true, token, head, channel), fetch(args.a, true, head, 0),
            fetch(args.dt_bias, true, head, channel)};
}

// β, or the scan's Δ.
__device__ inline float beta_of(const Args& args, const Gates& gates) {
    const float x = gates.beta.value();
    if (args.gate != SCAN_GATE) return args.beta_scale * (args.squashes_beta ? sigmoid(x) : x);
    const float dt = x + gates.bias.value();
    return fminf(fmaxf(args.squashes_beta ? softplus(dt) : dt, args.least_step), args.largest_step);
}

// The logarithm of the decay.
__device__ inline float gamma_of(const Args& args, const Gates& gates) {
    if (args.gate == SCAN_GATE) return gates.a.value() * beta_of(args, gates);
    if (args.gate == LOG_GATE) return gates.g.value();
    const float rate = expf(gates.a.value()), x = gates.g.value() + gates.bias.value();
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
