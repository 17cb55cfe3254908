// Online softmax over accumulator fragments, in base 2.
#pragma once
#include "codec.cuh"

constexpr float LOG2_E = 1.44269504088896341f;

__device__ inline float exp2_approx(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Over the four lanes that share a row.
__device__ inline float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
    return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// The largest of this lane's scores in one row.
template <int N>
__device__ inline float lane_max(const float (&s)[N][4], int half) {
    constexpr int CHAINS = 4;
    float largest[CHAINS];
#pragma unroll
    for (int c = 0; c < 2 * N; ++c) {
        const float score = s[c / 2][2 * half + c % 2];
        largest[c % CHAINS] = c < CHAINS ? score : fmaxf(largest[c % CHAINS], score);
    }
#pragma unroll
    for (int c = 1; c < CHAINS && c < 2 * N; ++c) largest[0] = fmaxf(largest[0], largest[c]);
    return fmaxf(largest[0], -INFINITY_F32);
}

// The same, but at least 0, and possibly NaN if a score is. It takes integer maxima, of which SM 9.0 does two at once.
template <int N>
__device__ inline float lane_bound(const float (&s)[N][4], int half) {
    int largest[2] = {};
#pragma unroll
    for (int n = 0; n < N; ++n) largest[n % 2] = max(max(largest[n % 2], __float_as_int(s[n][2 * half])), __float_as_int(s[n][2 * half + 1]));
    return __int_as_float(max(largest[0], largest[1]));
}

// The state of the 2 * M rows that a lane has a part of.
template <int M>
struct Softmax {
    // The maximum is raised only when a score passes it by this much, which saves nearly all
    // rescaling. Weights then reach 2^8, well inside f16. Quantizing P and skipping need the true one.
    static constexpr float SLACK = LOSSY ? 0.0f : 8.0f;
    // A fused multiply-add keeps the rounding error of the maximum in each exponent. From a maximum
    // of this size on, that error could make the weights overflow or vanish.
    static constexpr float COARSE = 1 << 24;
    // Whether `lane_bound` first tells if any maximum may have to be raised.
    static constexpr bool BOUNDS_FIRST = __CUDA_ARCH__ == 900 && !LOSSY;

    float top[M][2];
    float sum[M][2];  // of this lane's columns

    __device__ Softmax() {
#pragma unroll
        for (int r = 0; r < 2 * M; ++r) {
            top[r / 2][r % 2] = -INFINITY_F32;
            sum[r / 2][r % 2] = 0.0f;
        }
    }

    // Turns scores into weights, and brings the sums `o` to their scale.
    template <int N, int D>
    __device__ void absorb(float (&s)[M][N][4], float to_log2, float (&o)[M][D][4]) {
        weigh(s, to_log2, [&](int m, int half, float shrink) {
#pragma unroll
            for (int c = 0; c < 2 * D; ++c) o[m][c / 2][2 * half + c % 2] *= shrink;
        });
    }

    // `to_log2` is positive, and scales the scores to base 2. If earlier weights must shrink, calls
    // on_shrink(m, half, factor) for each row.
    template <int N, typename OnShrink>
    __device__ void weigh(float (&s)[M][N][4], float to_log2, OnShrink on_shrink) {
        float tile_top[M][2], factor[M][2];
        bool raised = false;
#pragma unroll
        for (int r = 0; r < 2 * M; ++r) {
            const int m = r / 2, half = r % 2;
            tile_top[m][half] = BOUNDS_FIRST ? __fmul_rn(lane_bound(s[m], half), to_log2) : lane_top(s, m, half, to_log2);
            factor[m][half] = to_log2;
            raised |= !(tile_top[m][half] <= top[m][half] + SLACK) | is_coarse(m, half);
        }
        if (__builtin_expect(__any_sync(~0u, raised), 0)) {
#pragma unroll
            for (int r = 0; r < 2 * M; ++r) {
                const int m = r / 2, half = r % 2;
                on_shrink(m, half, raise(m, half, quad_max(BOUNDS_FIRST ? lane_top(s, m, half, to_log2) : tile_top[m][half])));
                if (!is_coarse(m, half)) continue;
                // These scores are rounded as their maximum was.
                factor[m][half] = 1.0f;
#pragma unroll
                for (int c = 0; c < 2 * N; ++c) {
                    float& score = s[m][c / 2][2 * half + c % 2];
                    score = __fmul_rn(score, to_log2);
                }
            }
        }
#pragma unroll
        for (int r = 0; r < 2 * M; ++r) {
            const int m = r / 2, half = r % 2;
            const float base = finite_top(m, half);
#pragma unroll
            for (int c = 0; c < 2 * N; ++c) {
                float& weight = s[m][c / 2][2 * half + c % 2];
                weight = exp2_approx(fmaf(weight, factor[m][half], -base));
                sum[m][half] += weight;
            }
        }
    }

    // Whether every score of this lane is below its row's maximum by more than -`log2_ratio`.
    template <int N>
    __device__ bool is_faint(const float (&s)[M][N][4], float to_log2, float log2_ratio) const {
        bool faint = true;
#pragma unroll
        for (int r = 0; r < 2 * M; ++r) faint &= lane_top(s, r / 2, r % 2, to_log2) < top[r / 2][r % 2] + log2_ratio;
        return faint;
    }

    struct Total {
        float normaliser;  // 0 for an empty row
        float log2_sum;
    };

    // `sink` is in base 2, and -inf for none.
    __device__ Total finish(int m, int half, float sink) {
        sum[m][half] += __shfl_xor_sync(~0u, sum[m][half], 1);
        sum[m][half] += __shfl_xor_sync(~0u, sum[m][half], 2);
        const float shrink = raise(m, half, sink);
        const float total = sum[m][half] + exp2_approx(sink - finite_top(m, half));
        return {total > 0.0f ? shrink / total : 0.0f, top[m][half] + log2f(total)};
    }

private:
    template <int N>
    __device__ static float lane_top(const float (&s)[M][N][4], int m, int half, float to_log2) {
        return __fmul_rn(lane_max(s[m], half), to_log2);
    }

    // A row that has seen no key must not compute -inf - -inf.
    __device__ float finite_top(int m, int half) const {
        return top[m][half] == -INFINITY_F32 ? 0.0f : top[m][half];
    }

    __device__ bool is_coarse(int m, int half) const { return fabsf(finite_top(m, half)) >= COARSE; }

    // Returns the factor by which earlier weights shrink.
    __device__ float raise(int m, int half, float score) {
        const float before = top[m][half];
        top[m][half] = fmaxf(before, score);
        const float shrink = exp2_approx(before - finite_top(m, half));
        sum[m][half] *= shrink;
        return shrink;
    }
};
