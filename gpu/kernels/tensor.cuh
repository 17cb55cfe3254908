// Element access to a strided `Tensor` of any type. An absent tensor has a null `data`.
#pragma once
#include "codec.cuh"

__device__ inline char* address(const Tensor& t, long long i, long long j = 0, long long k = 0,
                                long long l = 0) {
    return t.data + i * t.byte_strides[0] + j * t.byte_strides[1] + k * t.byte_strides[2] +
           l * t.byte_strides[3];
}

__device__ inline float load(const Tensor& t, long long i, long long j = 0, long long k = 0,
                             long long l = 0) {
    const char* at = address(t, i, j, k, l);
    if (t.dtype == BF16) return from_bf16(*(const unsigned short*)at);
    if (t.dtype == F16) return from_f16(*(const unsigned short*)at);
    if (t.dtype == E4M3) return decode(*(const unsigned char*)at, E4M3_FORMAT);
    return *(const float*)at;
}

// The bits of an f32, f16 or bf16. Unlike `load`, `fetch` does not wait for them, so many can be on their way at once.
struct Fetched {
    unsigned low, high;
    int dtype;

    __device__ float value() const { return dtype == F16 ? from_f16(low) : __uint_as_float(high << 16 | (dtype == F32 ? low : 0)); }
};

// It is 0 if the tensor is absent, or the element does not exist.
__device__ inline Fetched fetch(const Tensor& t, bool exists, long long i, long long j, long long k = 0, long long l = 0) {
    const auto* halves = (const unsigned short*)address(t, i, j, k, l);
    Fetched x = {0, 0, t.dtype};
    if (exists && t.data) x.low = halves[0], x.high = halves[t.dtype == F32];
    return x;
}

__device__ inline long long load_index(const Tensor& t, long long i, long long j = 0, long long k = 0) {
    const char* at = address(t, i, j, k);
    return t.dtype == I64 ? *(const long long*)at : *(const int*)at;
}

__device__ inline void store_index(int x, const Tensor& t, long long i, long long j = 0) {
    *(int*)address(t, i, j) = x;
}

// FP8 saturates.
__device__ inline void store(float x, const Tensor& t, long long i, long long j = 0, long long k = 0,
                             long long l = 0) {
    char* at = address(t, i, j, k, l);
    if (t.dtype == BF16) *(unsigned short*)at = pack_bf16(x, 0.0f);
    else if (t.dtype == F16) *(unsigned short*)at = pack_f16(x, 0.0f);
    else if (t.dtype == E4M3) *at = encode(saturate(x, E4M3_FORMAT), E4M3_FORMAT);
    else if (t.dtype == E4M3FNUZ) *at = encode(saturate(x, E4M3FNUZ_FORMAT), E4M3FNUZ_FORMAT);
    else if (t.dtype == E5M2) *at = encode(saturate(x, E5M2_FORMAT), E5M2_FORMAT);
    else *(float*)at = x;
}

struct Span {
    int start, length;
};

// The rows of one sequence. Without offsets, one sequence has them all.
__device__ inline Span sequence_rows(const Tensor& offsets, int sequence, int total) {
    if (!offsets.data) return {0, total};
    const int start = load_index(offsets, sequence);
    return {start, int(load_index(offsets, sequence + 1)) - start};
}
