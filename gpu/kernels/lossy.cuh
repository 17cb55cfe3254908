// The pieces that make the attention kernel quantized or sparse. They are compiled in if LOSSY.
#pragma once
#include "nvfp4.cuh"
#include "scores.cuh"
#include "tile.cuh"

// Blocks along the dims of each row. With UNSCALED, the caller applies the global scale.
template <int THREADS, bool UNSCALED, int ROWS, int WIDTH>
__device__ inline void quantize_rows(Tile<ROWS, WIDTH>& tile, float global) {
    for (int at = threadIdx.x; at < ROWS * WIDTH / NVFP4_BLOCK; at += THREADS) {
        Element* values = &tile.at[at % ROWS][at / ROWS * NVFP4_BLOCK];
        quantize_block(NVFP4_BLOCK, global, [&](int i) { return widen(values[i]); },
                       [&](int i, const Nvfp4Block& block, float x) {
                           values[i] = pack(UNSCALED ? block.unscaled(x) : block.dequantized(x), 0.0f);
                       });
    }
    __syncthreads();
}

// Blocks along the keys of each dim, from row `first_raw` on. Rows past the sequence's end repeat
// its last key, which leaves the scale of their block as it is.
template <int THREADS, int ROWS, int WIDTH>
__device__ inline void quantize_columns(Tile<ROWS, WIDTH>& tile, float global, int first_raw) {
    for (int at = threadIdx.x; at < ROWS / NVFP4_BLOCK * WIDTH; at += THREADS) {
        const int row = at / WIDTH * NVFP4_BLOCK, column = at % WIDTH;
        if (row < first_raw) continue;
        quantize_block(NVFP4_BLOCK, global, [&](int i) { return widen(tile.at[row + i][column]); },
                       [&](int i, const Nvfp4Block& block, float x) {
                           tile.at[row + i][column] = pack(block.dequantized(x), 0.0f);
                       });
    }
    __syncthreads();
}

// N:M. A group of 4 lies in two neighbouring lanes and a group of 8 in four.
template <int M, int N>
__device__ inline void sparsify(float (&s)[M][N][4], const Args& args, const Row* rows, int first_key) {
    const int lane = threadIdx.x % 32;
    const bool keeps_ties = args.sparsity_m == 8;
#pragma unroll
    for (int at = 0; at < 2 * M * N; ++at) {
        const int r = at / N, n = at % N;
        float* own = &s[r / 2][n][r % 2 * 2];
        int beaten[2] = {own[1] > own[0], own[0] > own[1] || (!keeps_ties && own[0] == own[1])};
        for (int partner = 1; partner < args.sparsity_m / 2; ++partner) {
            const bool wins_ties = !keeps_ties && (lane & partner);
#pragma unroll
            for (int theirs = 0; theirs < 2; ++theirs) {
                const float other = __shfl_xor_sync(~0u, own[theirs], partner);
                for (int c = 0; c < 2; ++c) beaten[c] += other > own[c] || (wins_ties && other == own[c]);
            }
        }
#pragma unroll
        for (int c = 0; c < 2; ++c) {
            const int key = first_key + n * 8 + lane % 4 * 2 + c;
            const unsigned distance = rows[r * 8 + lane / 4].position - key;
            const bool dense = key < args.dense_sink_tokens || distance < unsigned(args.dense_recent_tokens);
            if (!dense && beaten[c] >= args.sparsity_n) own[c] = -INFINITY_F32;
        }
    }
}

// Leaves out the global scale, so that the weights survive their rounding to the element type.
template <int M, int N>
__device__ inline void quantize_weights(float (&p)[M][N][4], const Args& args) {
#pragma unroll
    for (int at = 0; at < M * N; ++at) {
        const int r = at / (N / 2), n = at % (N / 2) * 2;
        const auto weight = [&](int i) -> float& { return p[r / 2][n + i / 2][r % 2 * 2 + i % 2]; };
        if (args.p_is_fp8) {
#pragma unroll
            for (int i = 0; i < 4; ++i) weight(i) = round_e4m3(weight(i) / args.p_global);
            continue;
        }
        float largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 4; ++i) largest = fmaxf(largest, weight(i) = widen(pack(weight(i), 0.0f)));
        const Nvfp4Block block(quad_max(largest), args.p_global);
#pragma unroll
        for (int i = 0; i < 4; ++i) weight(i) = block.unscaled(weight(i));
    }
}
