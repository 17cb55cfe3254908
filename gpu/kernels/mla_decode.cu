// Decodes a packed cache. A thread takes eight channels.
#include "packed.cuh"

extern "C" __global__ void mla_decode(const __grid_constant__ Args args) {
    const long long at = 8 * (blockIdx.x * (long long)blockDim.x + threadIdx.x);
    const long long slot = at / args.cache.width;
    if (slot >= args.cache.slots) return;
    const int channel = at % args.cache.width;
    float x[8];
    load_eight(args.cache, locate(args.cache, slot), channel, x);
    for (int i = 0; i < 8; ++i) *(float*)address(args.rows, slot, channel + i) = x[i];
}
