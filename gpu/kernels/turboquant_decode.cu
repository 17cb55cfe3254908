// Decodes a key and a value. A warp is a block, and takes one token and head.
#include "reduce.cuh"
#include "turboquant.cuh"

extern "C" __global__ void turboquant_decode(const __grid_constant__ Args args) {
    __shared__ float y[MAX_WIDTH];
    const TurboSlot& slot = args.slot;
    const int token = blockIdx.x / args.heads, head = blockIdx.x % args.heads, lane = threadIdx.x,
              width = slot.width;
    const Bytes bytes = (Bytes)address(args.slots, token, head);
    float squares = 0.0f;
    for (int c = lane; c < width; c += 32) {
        const unsigned code = code_at(bytes, c, slot.key_bits);
        y[c] = slot.key_bits < 8 ? slot.centroids[code] : fp8_key(slot, code);
        squares += y[c] * y[c];
        store(value_at(slot, bytes, c), args.value, token, head, c);
    }
    float factor = 1.0f;
    if (slot.key_bits < 8) {
        factor = half_at(bytes + slot.norm) / sqrtf(warp_sum(squares) + 1e-16f);
        for (int c = lane; c < width; c += 32) store(y[c] * factor, args.key_rotated, token, head, c);
        hadamard(y, 1, width);
        factor *= rsqrtf(width);
    }
    for (int c = lane; c < width; c += 32) store(y[c] * factor, args.key, token, head, c);
}
