// The pieces that make the attention kernel quantized or sparse. They are compiled in if LOSSY.
#pragma once
#include "nvfp4.cuh"
#include "scores.cuh"
#include "tile.cuh"

// A block of V shares its scale with keys that no row may see.
__device__ inline KeyRange with_whole_blocks(const Args& args, KeyRange range, int keys) {
    if (args.v_global <= 0.0f) return range;
    return {range.start & -NVFP4_BLOCK, min((range.end + NVFP4_BLOCK - 1) & -NVFP4_BLOCK, keys)};
}

// The cache holds the values before this key already quantized.
__device__ inline int first_raw_key(const Args& args, int keys) { return args.v_cache_quantized ? keys & -NVFP4_BLOCK : 0; }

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
        const auto value = [&](int i) -> Element& { return tile.at[key_order(row) + key_order(i)][column]; };
        quantize_block(NVFP4_BLOCK, global, [&](int i) { return widen(value(i)); },
                       [&](int i, const Nvfp4Block& block, float x) { value(i) = pack(block.dequantized(x), 0.0f); });
    }
    __syncthreads();
}

// Calls visit(run, row, first) on each run of eight keys that this lane has of a row.
template <int M, int N, typename Visit>
__device__ inline void for_each_run(float (&s)[M][N][4], Visit visit) {
#pragma unroll
    for (int at = 0; at < M * N / 2; ++at) {
        const int r = at / (N / 4), n = at % (N / 4) * 4;
        float run[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) run[i] = s[r / 2][n + i / 2][r % 2 * 2 + i % 2];
        visit(run, r * 8 + threadIdx.x % 32 / 4, 8 * n + threadIdx.x % 4 * 8);
#pragma unroll
        for (int i = 0; i < 8; ++i) s[r / 2][n + i / 2][r % 2 * 2 + i % 2] = run[i];
    }
}

// N:M. Of two equal scores, the earlier wins in a group of 4, and neither in a group of 8.
template <int GROUP, int M, int N>
__device__ inline void sparsify_groups(float (&s)[M][N][4], const Args& args, const Row* rows, int first_key) {
    for_each_run(s, [&](float (&run)[8], int row, int first) {
        const int key = first_key + first, distance = rows[row].position - key;
        int beaten[8] = {};
        if (key < args.dense_sink_tokens || distance - 7 < args.dense_recent_tokens) {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const bool is_recent = unsigned(distance - i) < unsigned(args.dense_recent_tokens);
                if (key + i < args.dense_sink_tokens || is_recent) beaten[i] = -GROUP;
            }
        }
#pragma unroll
        for (int pair = 0; pair < 64; ++pair) {
            const int early = pair / 8, late = pair % 8;
            if (early >= late || early / GROUP != late / GROUP) continue;
            const bool late_wins = run[late] > run[early];
            beaten[early] += late_wins;
            beaten[late] += GROUP == 4 ? !late_wins : run[early] > run[late];
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) run[i] = beaten[i] >= args.sparsity_n ? -INFINITY_F32 : run[i];
    });
}

// The same for 2:4 where no key is kept dense. A score goes if it loses to two of the other three.
template <int M, int N>
__device__ inline void keep_two_of_four(float (&s)[M][N][4]) {
    for_each_run(s, [](float (&run)[8], int, int) {
        const auto hide_if_most = [](float& score, bool x, bool y, bool z) { score = (x & y) | (x & z) | (y & z) ? -INFINITY_F32 : score; };
#pragma unroll
        for (int first = 0; first < 8; first += 4) {
            float &a = run[first], &b = run[first + 1], &c = run[first + 2], &d = run[first + 3];
            const bool ab = b > a, ac = c > a, ad = d > a, bc = c > b, bd = d > b, cd = d > c;
            hide_if_most(a, ab, ac, ad), hide_if_most(b, !ab, bc, bd), hide_if_most(c, !ac, !bc, cd), hide_if_most(d, !ad, !bd, !cd);
        }
    });
}

// The first of a warp's `rows` has the earliest position.
template <int M, int N>
__device__ inline void sparsify(float (&s)[M][N][4], const Args& args, const Row* rows, int first_key) {
    if (args.sparsity_n == 0) return;
    const bool has_dense_keys = first_key < args.dense_sink_tokens || rows[0].position - (first_key + 8 * N - 1) < args.dense_recent_tokens;
    if (args.sparsity_m == 8) sparsify_groups<8>(s, args, rows, first_key);
    else if (args.sparsity_n != 2 || has_dense_keys) sparsify_groups<4>(s, args, rows, first_key);
    else keep_two_of_four(s);
}

// Leaves out the global scale, so that the weights survive their rounding to the element type.
template <int M, int N>
__device__ inline void quantize_weights(float (&p)[M][N][4], const Args& args) {
    if (args.p_is_fp8) {
        const Divisor by_global(args.p_global, args.p_global);
        return for_each_run(p, [&](float (&run)[8], int, int) {
#pragma unroll
            for (float& weight : run) weight = round_e4m3(by_global.divide(weight));
        });
    }
    for_each_run(p, [&](float (&run)[8], int, int) {
        float largest = 0.0f;
#pragma unroll
        for (int i = 0; i < 8; i += 2) {
            const unsigned pair = pack(run[i], run[i + 1]);
            run[i] = widen(pair), run[i + 1] = widen(pair >> 16);
            largest = fmaxf(largest, fmaxf(run[i], run[i + 1]));
        }
        const Nvfp4Block block(fmaxf(largest, __shfl_xor_sync(~0u, largest, 1)), args.p_global);
#pragma unroll
        for (float& weight : run) weight = block.code_of_size(weight) * block.scale;
    });
}
