// The fields of a TurboQuant slot, which may lie at any address.
#pragma once
#include "tensor.cuh"

typedef const unsigned char* Bytes;

__device__ inline float half_at(Bytes bytes) { return from_f16(bytes[0] | bytes[1] << 8); }

// Code `at` of a little-endian stream.
__device__ inline unsigned code_at(Bytes stream, int at, int bits) {
    const int bit = at * bits;
    const unsigned pair = stream[bit / 8] | (bit % 8 + bits > 8 ? stream[bit / 8 + 1] << 8 : 0);
    return pair >> bit % 8 & ((1 << bits) - 1);
}

// An `e4b15` byte is the top of an f16 whose exponent has a leading zero.
__device__ inline float fp8_key(const TurboSlot& slot, unsigned byte) {
    return slot.is_e4b15 ? from_f16((byte & 0x80) << 8 | (byte & 0x7F) << 7) : from_e4m3_pair(byte).x;
}

__device__ inline float value_at(const TurboSlot& slot, Bytes bytes, int channel) {
    return fmaf(code_at(bytes + slot.values, channel, slot.value_bits), half_at(bytes + slot.scale),
                half_at(bytes + slot.scale + 2));
}

// Multiplies each of `rows` rows in shared memory by the Hadamard matrix, without normalising. The
// whole block takes part.
__device__ inline void hadamard(float* x, int rows, int width) {
    for (int half = 1; half < width; half *= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < rows * width / 2; pair += blockDim.x) {
            const int low = 2 * pair - (pair & (half - 1));
            const float a = x[low], b = x[low + half];
            x[low] = a + b, x[low + half] = a - b;
        }
    }
    __syncthreads();
}
