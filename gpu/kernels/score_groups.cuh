// Runs of GROUP neighbouring scores.
#pragma once
#include "positions.cuh"

// The scores of one row. A column that the row may not use is -inf, and so is all of group -1.
struct ScoreGroups {
    const Tensor& logits;
    int row, start, end;
    // Null unless the scores are f32, side by side and aligned.
    const float4* plain;

    __device__ ScoreGroups(const Args& args, int row) : logits(args.logits), row(row) {
        const Span visible = visible_columns(args.window, row);
        start = visible.start, end = visible.start + visible.length;
        const char* first = address(logits, row);
        plain = logits.dtype == F32 && logits.byte_strides[1] == 4 && (long long)first % 16 == 0 ? (const float4*)first : nullptr;
    }

    // Reads the groups `group_of(0)` to `group_of(N - 1)`. All the wide loads start before any is awaited.
    template <int N, typename GroupOf>
    __device__ void read(float (&scores)[N][GROUP], GroupOf group_of) const {
        const auto is_whole = [&](int first) { return plain && first >= start && first + GROUP <= end; };
        bool has_rest = false;
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const int first = group_of(n) * GROUP;
            has_rest |= !is_whole(first) && first + GROUP > start && first < end;
#pragma unroll
            for (int i = 0; i < GROUP; i += 4) {
                const float4 four = is_whole(first) ? __ldg(plain + (first + i) / 4u) : float4{-INFINITY_F32, -INFINITY_F32, -INFINITY_F32, -INFINITY_F32};
                scores[n][i] = four.x, scores[n][i + 1] = four.y, scores[n][i + 2] = four.z, scores[n][i + 3] = four.w;
            }
        }
        if (!has_rest) return;
        // A loop that moves each score into place is much shorter than one copy of `load` for each.
#pragma unroll 1
        for (int at = 0; at < N * GROUP; ++at) {
            const int column = group_of(at / GROUP) * GROUP + at % GROUP;
            if (is_whole(column - at % GROUP) || column < start || column >= end) continue;
            const float score = load(logits, row, column);
#pragma unroll
            for (int place = 0; place < N * GROUP; ++place) {
                if (place == at) scores[place / GROUP][place % GROUP] = score;
            }
        }
    }
};
