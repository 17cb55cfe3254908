// Encodes a key and a value. A warp is a block, and takes one token and head.
//
// Codes wait in shared memory, and each lane then builds whole bytes, so no two write to one.
#include "reduce.cuh"
#include "turboquant.cuh"

__device__ inline unsigned encode_fp8_key(const TurboSlot& slot, float x) {
    if (!slot.is_e4b15) return encode(saturate(x, E4M3_FORMAT), E4M3_FORMAT);
    unsigned short half;
    asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return (half >> 8 & 0x80) | (min(half & 0x7FFF, 0x3F00) + 0x40) >> 7;
}

// Byte `at` of the stream of these codes.
__device__ inline unsigned stream_byte(const unsigned char* codes, int width, int bits, int at) {
    unsigned window = 0;
    const int first = 8 * at / bits;
    for (int code = first; code < width && code * bits < 8 * at + 8; ++code)
        window |= codes[code] << (code - first) * bits;
    return window >> (8 * at - first * bits);
}

extern "C" __global__ void turboquant_encode(const __grid_constant__ Args args) {
    __shared__ float y[MAX_WIDTH];
    __shared__ unsigned char keys[MAX_WIDTH], values[MAX_WIDTH];
    const TurboSlot& slot = args.slot;
    const int token = blockIdx.x / args.heads, head = blockIdx.x % args.heads, lane = threadIdx.x,
              width = slot.width;
    if (blockIdx.x == 0 && args.centroids.data && lane < 1 << slot.key_bits)
        store(slot.centroids[lane], args.centroids, lane);
    if (token >= args.tokens) return;

    // The minimum is stored as f16, and must not become infinite.
    const auto value_at = [&](int c) {
        return fminf(fmaxf(load(args.value, token, head, c), -65504.0f), 65504.0f);
    };
    float squares = 0.0f, least = INFINITY_F32, most = -INFINITY_F32;
    for (int c = lane; c < width; c += 32) {
        const float value = value_at(c);
        y[c] = load(args.key, token, head, c);
        squares += y[c] * y[c], least = fminf(least, value), most = fmaxf(most, value);
    }
    const float norm = sqrtf(warp_sum(squares)), top = (1 << slot.value_bits) - 1;
    least = -warp_max(-least);
    const float step = fmaxf((warp_max(most) - least) / top, 1e-8f);
    if (slot.key_bits < 8) hadamard(y, 1, width);
    for (int c = lane; c < width; c += 32) {
        values[c] = fminf((value_at(c) - least) / step + 0.5f, top);
        const float unit = y[c] / (norm + 1e-8f) * rsqrtf(width);
        int code = 0;
        for (int i = 1; slot.key_bits < 8 && i < 1 << slot.key_bits; ++i)
            code += (slot.centroids[i - 1] + slot.centroids[i]) / 2.0f <= unit;
        keys[c] = slot.key_bits < 8 ? code : encode_fp8_key(slot, y[c]);
    }
    __syncthreads();

    const long long number = args.cache.data ? load_index(args.slot_mapping, token) : -1;
    const int end = slot.scale + 4;
    for (int at = lane; at < slot.bytes; at += 32) {
        const unsigned byte = at < slot.norm     ? stream_byte(keys, width, slot.key_bits, at)
                              : at < slot.values ? pack_f16(norm, 0.0f) >> 8 * (at - slot.norm)
                              : at < slot.scale
                                  ? stream_byte(values, width, slot.value_bits, at - slot.values)
                              : at < end ? pack_f16(step, least) >> 8 * (at - slot.scale)
                                         : 0;
        *address(args.slots, token, head, at) = byte;
        if (number >= 0 && at < end) {
            *address(args.cache, number / args.block_size,
                     (number % args.block_size * args.heads + head) * slot.bytes + at) = byte;
        }
    }
}
