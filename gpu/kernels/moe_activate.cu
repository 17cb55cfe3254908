// SiLU of the gate times the up projection, for one element of a slot.
#include "linear.cuh"

extern "C" __global__ void moe_activate(const Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const int slot = at / args.width, channel = at % args.width;
    if (slot >= args.rows) return;
    const float gate = load(args.from, slot, channel), up = load(args.from, slot, args.width + channel);
    const float activation = gate / (1.0f + expf(-gate));
    store((args.rounds ? round_to(activation, args.from.dtype) : activation) * up, args.to, slot, channel);
}
