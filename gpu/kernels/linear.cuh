// What the kernels of linear layers and experts share.
#pragma once
#include "tensor.cuh"

__device__ inline float round_to(float x, int dtype) {
    return dtype == BF16 ? round_bf16(x) : dtype == F16 ? from_f16(pack_f16(x, 0.0f)) : x;
}

__device__ inline float load_scale(const Tensor& t, long long i, long long j, long long k = 0) {
    return __ldg((const float*)address(t, i, j, k));
}

// The sum is rounded before it meets a bias.
__device__ inline void store_biased(float sum, const Tensor& bias, const Tensor& out, int row, int column) {
    store(bias.data ? round_to(sum, out.dtype) + load(bias, column) : sum, out, row, column);
}

struct TilePlace {
    int m, n;
};

// Neighbouring numbers take `group` tiles of tokens against the same weights, which stay in the cache.
__device__ inline TilePlace tile_of(int number, int tiles_m, int tiles_n, int group) {
    group = min(group, tiles_m);
    const int first = number / (group * tiles_n) * group, within = number % (group * tiles_n);
    const int height = min(group, tiles_m - first);
    return {first + within % height, within / height};
}
