// A tile's weights on their way from the softmax to the product with V.
#pragma once
#include "hopper/store_row.cuh"
#include "mma.cuh"
#include "softmax.cuh"

// What the sums of a lane's two rows must be multiplied by before they meet the new weights.
struct Shrink {
    float factors[2] = {1.0f, 1.0f};

    template <int D>
    __device__ void apply(float (&o)[D][4]) const {
        if (__builtin_expect(__all_sync(~0u, factors[0] == 1.0f && factors[1] == 1.0f), 1)) return;
#pragma unroll
        for (int i = 0; i < 4 * D; ++i) o[i / 4][i % 4] *= factors[i % 4 / 2];
    }
};

// Turns scores into weights, while the tensor cores may still be adding to the sums.
template <int N>
__device__ inline Shrink weigh(Softmax<1>& softmax, float (&s)[1][N][4], float to_log2) {
    Shrink shrink;
    softmax.weigh(s, to_log2, [&](int, int half, float factor) { shrink.factors[half] = factor; });
    return shrink;
}

template <int D>
__device__ inline void store_sums(char* row, int first_column, int width, const float (&o)[D][4], int half,
                                  float factor) {
    store_row<D>(row, first_column, width,
                 [&](int d) { return pack(o[d][2 * half] * factor, o[d][2 * half + 1] * factor); });
}
