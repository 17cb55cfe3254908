// What happens to a tile of products before the softmax: soft cap, biases and masks.
#pragma once
#include "mma.cuh"
#include "softmax.cuh"

struct KeyRange {
    int start, end;
};

// One query and head.
struct Row {
    const Element* rel_logits;
    int position;
    float slope;
#if EXTENDED
    const char* mask;
    KeyRange visible;
#endif
};

// The host has turned `causal` and "no limit" into two windows.
__device__ inline KeyRange visible_keys(const Args& args, int position, int keys) {
    return {max(position - args.window_left, 0), min(position + args.window_right + 1, keys)};
}

// Which key of a tile a column holds, and the reverse. In a lossy build each lane gets runs of eight
// neighbours, so that it holds whole N:M groups and half a block of P.
__device__ constexpr int key_order(int at) { return LOSSY ? (at & ~30) | (at >> 2 & 6) | (at & 6) << 2 : at; }

// Calls visit(score, row, key) on each score of this lane. `rows` are its warp's.
template <int M, int N, typename Visit>
__device__ inline void for_each_score(float (&s)[M][N][4], const Row* rows, int first_key, Visit visit) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int r = 0; r < 2 * M; ++r) {
        const Row row = rows[r * 8 + lane / 4];
#pragma unroll
        for (int c = 0; c < 2 * N; ++c) {
            const int key = first_key + key_order(lane % 4 * 2) + key_order(c / 2 * 8 + c % 2);
            visit(s[r / 2][c / 2][r % 2 * 2 + c % 2], row, key);
        }
    }
}

// Relative logits are read once, straight from memory; this hides the wait behind the products.
__device__ inline void prefetch_rel_logits(const Args& args, const Row& row, int first_key, int keys) {
#pragma unroll
    for (int last = 0; last < 2; ++last) {
        const int distance = min(max(row.position - first_key - last * (keys - 1), 0), args.extent - 1);
        asm volatile("prefetch.global.L1 [%0];" :: "l"(row.rel_logits + distance));
    }
}

// Returns the positive factor that takes the scores to base 2. Where nothing has to be added, the
// products stay as they are and that factor includes the scale.
template <int M, int N>
__device__ inline float apply_biases(float (&s)[M][N][4], const Args& args, const Row* rows,
                                     int first_key, float scale, bool within_extent) {
    if (args.softcap > 0.0f) {
        const float to_unit = scale / args.softcap;
        for_each_score(s, rows, first_key, [&](float& score, const Row&, int) {
            score = tanhf(score * to_unit);
        });
        scale = args.softcap;
    }
    if (args.alibi_slopes.data || scale <= 0.0f) {
        for_each_score(s, rows, first_key, [&](float& score, const Row& row, int key) {
            score = score * scale - row.slope * abs(row.position - key);
        });
        scale = 1.0f;
    }
    if (within_extent) {
        for_each_score(s, rows, first_key, [&](float& score, const Row& row, int key) {
            const int distance = row.position - key;
            const bool biased = unsigned(distance) < unsigned(args.extent);
            score = fmaf(score, scale, widen(biased ? __ldg(row.rel_logits + distance) : Element(0)));
        });
        scale = 1.0f;
    }
    return scale * LOG2_E;
}

template <int M, int N>
__device__ inline void apply_mask(float (&s)[M][N][4], const Args& args, const Row* rows, int first_key,
                                  int keys) {
    for_each_score(s, rows, first_key, [&](float& score, const Row& row, int key) {
#if EXTENDED
        const KeyRange visible = row.visible;
#else
        const KeyRange visible = visible_keys(args, row.position, keys);
#endif
        if (key < visible.start || key >= visible.end) score = -INFINITY_F32;
    });
}
