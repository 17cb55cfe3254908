// Eight neighbouring channels of one row of a matrix, whatever its float type. Aligned ones move together.
#pragma once
#include "tensor.cuh"

// The channels that a thread of a launch with one for each eight takes.
struct ChannelRun {
    int row, first, width;

    __device__ static ChannelRun of_thread(int width) {
        const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
        const int runs = (width + 7) / 8;
        return {int(at / runs), int(at % runs * 8), width};
    }

    // Channels from `width` on are zero.
    __device__ void read(float (&x)[8], const Tensor& t) const {
        if (!is_one_piece(t)) {
#pragma unroll
            for (int at = 0; at < 8; ++at) x[at] = first + at < width ? load(t, row, first + at) : 0.0f;
            return;
        }
        widen(x, *(const uint4*)address(t, row, first), t.dtype);
    }

    __device__ static void widen(float (&x)[8], uint4 piece, int dtype) {
        const unsigned words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            const unsigned short code = words[at / 2] >> at % 2 * 16;
            x[at] = dtype == BF16 ? from_bf16(code) : from_f16(code);
        }
    }

    __device__ void write(const float (&x)[8], const Tensor& t) const {
        if (is_one_piece(t)) {
            const auto pair = [&](int at) { return t.dtype == BF16 ? pack_bf16(x[at], x[at + 1]) : pack_f16(x[at], x[at + 1]); };
            *(uint4*)address(t, row, first) = {pair(0), pair(2), pair(4), pair(6)};
            return;
        }
#pragma unroll
        for (int at = 0; at < 8; ++at) {
            if (first + at < width) store(x[at], t, row, first + at);
        }
    }

    __device__ bool is_one_piece(const Tensor& t) const {
        const bool is_narrow = (t.dtype == BF16 || t.dtype == F16) && t.byte_strides[1] == 2;
        return is_narrow && first + 8 <= width && (long long)address(t, row, first) % 16 == 0;
    }
};
