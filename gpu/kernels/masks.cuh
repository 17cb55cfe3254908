// Spans, chunks and an explicit mask, in the EXTENDED build of attention.
#pragma once
#include "scores.cuh"
#include "tensor.cuh"

__device__ inline KeyRange with_spans_and_chunks(const Args& args, int sequence, int position, int keys) {
    KeyRange visible = visible_keys(args, position, keys);
    const long long farthest = min(position + args.span_reach + 1, keys);
    for (int span = 0; span < args.span_count; ++span) {
        const long long start = load_index(args.spans, sequence, span, 0), end = load_index(args.spans, sequence, span, 1);
        if (start <= position && position < end) visible.end = max(visible.end, int(min(end, farthest)));
    }
    if (args.chunk_size == 0) return visible;
    if (position < 0) return {0, 0};
    const int first = position - position % args.chunk_size;
    return {max(visible.start, first), min(visible.end, first + args.chunk_size)};
}

// In base 2, where the lowest number of bf16 and f32 becomes -inf.
__device__ inline float mask_bias(const Args& args, const Row& row, int column) {
    const char* at = row.mask + column * args.mask.byte_strides[3];
    if (args.mask.dtype == U8) return *at ? 0.0f : -INFINITY_F32;
    if (args.mask.dtype == F32) return *(const float*)at * LOG2_E;
    return (args.mask.dtype == BF16 ? from_bf16(*(const Element*)at) : from_f16(*(const Element*)at)) * LOG2_E;
}

// Takes the scores to base 2. A huge bias must not meet a factor later, whose rounding would not cancel.
// The keys before `prefix` have no entries.
template <int M, int N>
__device__ inline void apply_explicit_mask(float (&s)[M][N][4], const Args& args, const Row* rows, int first_key,
                                           int prefix, float to_log2) {
    for_each_score(s, rows, first_key, [&](float& score, const Row& row, int key) {
        const bool is_visible = key >= row.visible.start && key < row.visible.end;
        const float bias = is_visible && key >= prefix ? mask_bias(args, row, (key - prefix) / args.mask_keys) : 0.0f;
        score = is_visible ? fmaf(score, to_log2, bias) : -INFINITY_F32;
    });
}

// The first tile from `key` on in which the mask shows a key of `range` to some row, or `end` if there is none.
// Every thread of the block must call it.
__device__ inline int first_shown_tile(const Args& args, const Row* rows, KeyRange range, int prefix, int key, int end) {
    if (!args.mask.data) return key;
    for (; key < end; key += BLOCK_KEYS) {
        const int first = max(key, range.start) - prefix, last = min(key + BLOCK_KEYS, range.end) - 1 - prefix;
        if (first < 0) break;
        const int column = first / args.mask_keys, count = last / args.mask_keys - column + 1;
        const auto shows = [&](int row, int at) { return mask_bias(args, rows[row], column + at) > -INFINITY_F32; };
        // One entry of each row settles most tiles.
        if (__syncthreads_or(threadIdx.x < BLOCK_ROWS && shows(threadIdx.x, threadIdx.x % count))) break;
        if (count == 1) continue;
        const int shift = 32 - __clz(count - 1);
        bool is_shown = false;
#pragma unroll 4
        for (int at = threadIdx.x; at < BLOCK_ROWS << shift; at += blockDim.x) {
            is_shown |= shows(at >> shift, min(at & ((1 << shift) - 1), count - 1));
        }
        if (__syncthreads_or(is_shown)) break;
    }
    return key;
}
