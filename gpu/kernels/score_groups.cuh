// Runs of GROUP neighbouring scores.
#pragma once
#include "positions.cuh"
#include "radix_select.cuh"

// A column that the row may not use is -inf, and so is all of group -1.
__device__ inline void load_group(float* scores, const Args& args, int row, Span visible, int group) {
    const int first = group * GROUP, end = visible.start + visible.length;
    const char* at = address(args.logits, row, first);
    const bool is_plain = args.logits.dtype == F32 && args.logits.byte_strides[1] == 4 && (long long)at % 16 == 0;
    if (is_plain && first >= visible.start && first + GROUP <= end) {
#pragma unroll
        for (int i = 0; i < GROUP; i += 4) {
            const float4 four = __ldg((const float4*)at + i / 4);
            scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
        }
        return;
    }
#pragma unroll
    for (int i = 0; i < GROUP; ++i) {
        scores[i] = first + i >= visible.start && first + i < end ? load(args.logits, row, first + i) : -INFINITY_F32;
    }
}
