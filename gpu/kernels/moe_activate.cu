// The step between an expert's two products, for one element of a slot.
#include "linear.cuh"

// The values of `ExpertActivation`.
constexpr int SILU = 0, GELU = 1, RELU2 = 3;

__device__ inline float activated(const Args& args, float g) {
    if (args.activation == SILU) return g / (1.0f + expf(-args.alpha * g));
    if (args.activation == GELU) return g * (0.5f + 0.5f * erff(g * 0.70710678f));
    // (1 + tanh(z)) / 2 is sigmoid(2 z).
    return g / (1.0f + expf(-1.59576912f * g * (1.0f + 0.044715f * g * g)));
}

extern "C" __global__ void moe_activate(const Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const int slot = at / args.width, channel = at % args.width;
    if (slot >= args.rows) return;
    const float gate = load(args.from, slot, args.interleaved ? 2 * channel : channel);
    if (args.activation == RELU2) return store(gate > 0.0f ? gate * gate : 0.0f, args.to, slot, channel);
    const float up = load(args.from, slot, args.interleaved ? 2 * channel + 1 : args.width + channel);
    const float activation = activated(args, fminf(gate, args.limit));
    const float factor = fmaxf(fminf(up, args.limit), -args.limit) + args.up_offset;
    store((args.rounds ? round_to(activation, args.from.dtype) : activation) * factor, args.to, slot, channel);
}
