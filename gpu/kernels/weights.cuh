// The values of a `Matrix` in any format of `linear`. Each step is one f32 operation, and none is fused.
#pragma once
#include "tensor.cuh"

// The values of `WeightFormat`.
enum { W_FLOAT, W_SPARSE24, W_INT4, W_INT8, W_MXFP4, W_MXFP8, W_NVFP4, W_Q8_0, W_Q4_0, W_Q4_K, W_Q6_K };

// A code or a zero point, which may share its element with others.
__device__ inline unsigned entry(const Fields& f, int expert, int row, int column) {
    const char* at = address(f.tensor, expert, row / f.rows, column / f.columns);
    const unsigned element = f.tensor.dtype == I32 ? *(const unsigned*)at : *(const unsigned char*)at;
    const int place = row % f.rows + column % f.columns;
    const int field = f.has_awq_order ? place / 2 + place % 2 * 4 : place;
    return element >> (field * f.bits) & ((1u << f.bits) - 1);
}

__device__ inline float scale_of(const Matrix& w, int expert, int row, int group) {
    if (w.format == W_MXFP4 || w.format == W_MXFP8) {
        return decode(*(const unsigned char*)address(w.scales.tensor, expert, row, group), E8M0_FORMAT);
    }
    const float scale = load(w.scales.tensor, expert, row, group);
    if (w.format != W_NVFP4) return scale;
    const float global = load(w.global, expert, row);
    return w.divides_by_global ? __fdiv_rn(scale, global) : __fmul_rn(scale, global);
}

__device__ inline int zero_of(const Matrix& w, int expert, int row, int group) {
    if (!w.zeros.tensor.data) return w.usual_zero;
    return (entry(w.zeros, expert, row, group) + w.zero_offset) & (2 * w.usual_zero - 1);
}

// In an f32's fields, an E2M1 code is its value times 2^-126. Bits above the code are ignored.
__device__ inline float from_e2m1(unsigned code) {
    return __uint_as_float((code & 7) << 22 | (code & 8) << 28) * 0x1p126f;
}

__device__ inline float ggml_weight(const Matrix& w, int expert, int row, int column) {
    const int length = w.format <= W_Q4_0 ? 32 : 256, i = column % length;
    const int size = w.format == W_Q8_0 ? 34 : w.format == W_Q4_0 ? 18 : w.format == W_Q4_K ? 144 : 210;
    const auto byte = [&](int at) -> int {
        return *(const unsigned char*)address(w.codes.tensor, expert, row, column / length * size + at);
    };
    const auto half = [&](int at) { return from_f16(byte(at) | byte(at + 1) << 8); };
    const auto nibble = [&](int at, int is_high) { return byte(at) >> (4 * is_high) & 15; };
    if (w.format == W_Q8_0) return half(0) * (signed char)byte(2 + i);
    if (w.format == W_Q4_0) return half(0) * (nibble(2 + i % 16, i / 16) - 8);
    if (w.format == W_Q4_K) {
        const int j = i / 32;
        const auto six_bits = [&](int kind) {
            const int early = byte(4 + 4 * kind + j % 4);
            return j < 4 ? early % 64 : nibble(8 + j, kind) + early / 64 * 16;
        };
        // Both products are exact.
        return half(0) * six_bits(0) * nibble(16 + j / 2 * 32 + i % 32, j % 2) - half(2) * six_bits(1);
    }
    const int low = nibble(i / 128 * 64 + i % 64, i / 64 % 2);
    const int high = byte(128 + i / 128 * 32 + i % 32) >> (i / 32 % 4 * 2) & 3;
    return half(208) * (signed char)byte(192 + i / 16) * (low + 16 * high - 32);
}

__device__ __noinline__ float weight_of(const Matrix& w, int expert, int row, int column) {
    if (w.format <= W_SPARSE24) return load(w.codes.tensor, expert, row, column);
    if (w.format >= W_Q8_0) return ggml_weight(w, expert, row, column);
    const int group = w.order.data ? load_index(w.order, expert, column) : column / w.group_size;
    const unsigned code = entry(w.codes, expert, row, column);
    const float value = w.format <= W_INT8    ? float(int(code) - zero_of(w, expert, row, group))
                        : w.format == W_MXFP8 ? decode(code, E4M3_FORMAT)
                                              : from_e2m1(code);
    return __fmul_rn(value, scale_of(w, expert, row, group));
}

// The 32 weights of a row from column `first` on, with zeros past its end. Nibbles come in one load.
__device__ inline void unpack_run(float (&values)[32], const Matrix& w, int expert, int row, int first) {
    if (!w.has_runs_of_nibbles || first + 32 > w.depth) {
#pragma unroll
        for (int at = 0; at < 32; ++at) values[at] = first + at < w.depth ? weight_of(w, expert, row, first + at) : 0.0f;
        return;
    }
    const uint4 bytes = *(const uint4*)address(w.codes.tensor, expert, row, first / 2);
    const unsigned words[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
    float scale = 0.0f, zero = 0.0f;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        if (half == 0 || w.group_size % 32 != 0) {
            const int group = (first + 16 * half) / w.group_size;
            scale = scale_of(w, expert, row, group);
            // A code in the low bits of 2^23 needs no conversion.
            zero = 0x1p23f + zero_of(w, expert, row, group);
        }
        if (w.format == W_INT4) {
#pragma unroll
            for (int at = 16 * half; at < 16 * half + 16; ++at) {
                values[at] = (__uint_as_float(0x4B000000 | (words[at / 8] >> (at % 8 * 4) & 15)) - zero) * scale;
            }
        } else {
#pragma unroll
            for (int at = 16 * half; at < 16 * half + 16; ++at) values[at] = from_e2m1(words[at / 8] >> (at % 8 * 4)) * scale;
        }
    }
}
