// Rows of tensors by token and head, eight channels at a time.
//
// If VECTORS is set, every tensor has the 16-bit type that IS_BF16 names, and each eight is one aligned load.
// Otherwise the tensors may have any types, strides and widths.
#pragma once
#include "tensor.cuh"

// A thread starts the loads of this number of eights before it uses the first.
constexpr int BATCH = VECTORS ? 4 : 1;

struct Eight {
#if VECTORS
    unsigned words[4];

    __device__ float operator[](int at) const {
        const unsigned word = words[at / 2];
        if (IS_BF16) return __uint_as_float(at % 2 ? word & 0xFFFF0000 : word << 16);
        return from_f16(at % 2 ? word >> 16 : word);
    }
#else
    float values[8];

    __device__ float operator[](int at) const { return values[at]; }
#endif
};

// Channels from `end` on are zero.
__device__ inline Eight load_eight(const Tensor& t, int token, int head, int channel, int end) {
#if VECTORS
    const uint4 words = *(const uint4*)(address(t, token, head) + 2 * channel);
    return {{words.x, words.y, words.z, words.w}};
#else
    Eight eight;
#pragma unroll
    for (int at = 0; at < 8; ++at) eight.values[at] = channel + at < end ? load(t, token, head, channel + at) : 0.0f;
    return eight;
#endif
}

__device__ inline void store_eight(const float (&x)[8], const Tensor& t, int token, int head, int channel, int end) {
#if VECTORS
    const auto pair = [&](int at) { return IS_BF16 ? pack_bf16(x[at], x[at + 1]) : pack_f16(x[at], x[at + 1]); };
    *(uint4*)(address(t, token, head) + 2 * channel) = {pair(0), pair(2), pair(4), pair(6)};
#else
#pragma unroll
    for (int at = 0; at < 8; ++at) {
        if (channel + at < end) store(x[at], t, token, head, channel + at);
    }
#endif
}

// Splits eight pairs. They lie side by side if `interleaved`, and otherwise `low` has the first of each.
__device__ inline void unzip(const Eight& low, const Eight& high, bool interleaved, float (&first)[8], float (&second)[8]) {
    if (interleaved) {
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            first[at] = low[2 * at], second[at] = low[2 * at + 1];
            first[4 + at] = high[2 * at], second[4 + at] = high[2 * at + 1];
        }
    } else {
#pragma unroll
        for (int at = 0; at < 8; ++at) first[at] = low[at], second[at] = high[at];
    }
}

// A row of f32 in shared memory. A thread reads back only what it has put there itself.
struct KeptRow {
    float4 *low, *high;

    __device__ KeptRow(int width) {
        extern __shared__ float4 kept_quads[];
        low = kept_quads;
        high = kept_quads + (width + 7) / 8;
    }

    __device__ void put(int channel, const float (&x)[8]) const {
        low[channel / 8] = {x[0], x[1], x[2], x[3]};
        high[channel / 8] = {x[4], x[5], x[6], x[7]};
    }

    __device__ void get(int channel, float (&x)[8]) const {
        const float4 a = low[channel / 8], b = high[channel / 8];
        x[0] = a.x, x[1] = a.y, x[2] = a.z, x[3] = a.w, x[4] = b.x, x[5] = b.y, x[6] = b.z, x[7] = b.w;
    }
};
