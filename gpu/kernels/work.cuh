// The share of an attention call that BLOCK_ROWS rows have: what they read, and where they go.
#pragma once
#include "scores.cuh"
#include "tensor.cuh"
#if EXTENDED
#include "masks.cuh"
#endif

// The rows that vote on a skip may be fewer than a block has room for.
__device__ inline int block_rows(const Args& args) { return LOSSY ? args.block_rows : BLOCK_ROWS; }

struct Work {
    int sequence, kv_head, split, first_row;
    Span queries, keys;

    __device__ Work(const Args& args, int task) {
        const auto take = [&](int count) {
            const int digit = task % count;
            task /= count;
            return digit;
        };
        // Neighbouring tasks read the same pages. Under a causal mask the last rows take longest,
        // so they start first.
        kv_head = take(args.kv_heads);
        first_row = (args.row_blocks - 1 - take(args.row_blocks)) * block_rows(args);
        split = take(args.splits);
        sequence = task;
        queries = sequence_rows(args.cu_seqlens_q, sequence, args.q_tokens);
        keys = args.page_size ? Span{0, int(load_index(args.seq_lens_k, sequence))}
                              : sequence_rows(args.cu_seqlens_k, sequence, args.k_tokens);
    }

    // The sequence is another launch's, or has no such rows.
    __device__ bool is_idle(const Args& args) const {
        return queries.length < args.min_queries || queries.length > args.max_queries || first_row >= rows(args);
    }

    // Where the rows end.
    __device__ int rows(const Args& args) const {
        return min(queries.length * args.group, first_row + block_rows(args));
    }

    __device__ int stored_head(const Args& args) const { return LOSSY ? kv_head / args.kv_repeat : kv_head; }

    // Rows past the end repeat the last one, so that everything they read exists.
    __device__ int query(const Args& args, int row) const {
        return min(first_row + row, rows(args) - 1) / args.group;
    }

    __device__ int head(const Args& args, int row) const {
        return kv_head * args.group + min(first_row + row, rows(args) - 1) % args.group;
    }

    __device__ int position(const Args& args, int row) const {
        return query(args, row) + (args.top_left ? 0 : keys.length - queries.length);
    }

    __device__ KeyRange keys_of(const Args& args, int row) const {
#if EXTENDED
        return with_spans_and_chunks(args, sequence, position(args, row), keys.length);
#else
        return visible_keys(args, position(args, row), keys.length);
#endif
    }

    // What any query of the sequence sees, leaving aside spans.
    __device__ KeyRange keys_of_sequence(const Args& args) const {
        const int first = args.top_left ? 0 : keys.length - queries.length;
        return {visible_keys(args, first, keys.length).start, visible_keys(args, first + queries.length - 1, keys.length).end};
    }

    // This split's part of the tiles that cover `range`.
    __device__ KeyRange share_of(const Args& args, KeyRange range, int tile) const {
        const int start = range.start / tile * tile;
        const int tiles = range.start < range.end ? (range.end - start - 1) / tile + 1 : 0;
        return {start + tiles * split / args.splits * tile, start + tiles * (split + 1) / args.splits * tile};
    }

    __device__ Row describe(const Args& args, int row) const {
        const int token = queries.start + query(args, row), head = this->head(args, row);
        Row described = {(const Element*)address(args.rel_logits, token, head), position(args, row),
                         args.alibi_slopes.data ? load(args.alibi_slopes, head) : 0.0f};
#if EXTENDED
        described.mask = address(args.mask, sequence, head / args.mask_readers, query(args, row) / args.mask_rows);
        described.visible = keys_of(args, row);
#endif
        return described;
    }

    // Only the first split has the sink.
    __device__ float log2_sink(const Args& args, int row) const {
        if (!args.sinks.data || split > 0) return -INFINITY_F32;
        return __fmul_rn(load(args.sinks, queries.start + query(args, row), head(args, row)), LOG2_E);
    }
};

// Where one key lies. A packed tensor is a single page.
struct Slot {
    int page, token;

    // Keys outside `range` repeat its edge, so that memory that the call does not use is never read.
    __device__ Slot(const Args& args, const Work& work, KeyRange range, int key) {
        key = min(max(key, range.start), range.end - 1);
        page = args.page_size ? load_index(args.block_table, work.sequence, key / args.page_size) : 0;
        token = args.page_size ? key % args.page_size : work.keys.start + key;
    }
};

// Which token of `out` and `lse` a row is. They are indexed by split, token and head.
__device__ inline int stored_token(const Args& args, const Work& work, int row) {
    return work.query(args, row) + (args.splits > 1 ? work.sequence * args.max_queries : work.queries.start);
}

// Returns the factor of a row's sums, and stores its LSE if the warp is the one that `stores`.
template <int M>
__device__ inline float finish_row(const Args& args, const Work& work, Softmax<M>& softmax, int m, int half, int row, bool stores) {
    const auto total = softmax.finish(m, half, work.log2_sink(args, row));
    if (stores && threadIdx.x % 4 == 0 && work.first_row + row < work.rows(args)) {
        *(float*)address(args.lse, work.split, stored_token(args, work, row), work.head(args, row)) = total.log2_sum * args.lse_from_log2;
    }
    return total.normaliser * args.v_scale;
}

// One of the two rows that a lane has of these fragments.
template <int D>
__device__ inline void store_half(const Args& args, const Work& work, const float (&o)[D][4], int half, int row, int first_column, float factor) {
    if (work.first_row + row >= work.rows(args)) return;
    char* out = address(args.out, work.split, stored_token(args, work, row), work.head(args, row));
#pragma unroll
    for (int d = 0; d < D; ++d) {
        const int column = first_column + d * 8 + threadIdx.x % 4 * 2;
        const float low = o[d][2 * half] * factor, high = o[d][2 * half + 1] * factor;
        if (column >= args.v_head_size) continue;
        if (args.splits > 1) *(float2*)(out + 4 * column) = {low, high};
        else *(unsigned*)(out + 2 * column) = pack(low, high);
    }
}

// One warp's rows and columns.
template <int M, int D>
__device__ inline void store_rows(const Args& args, const Work& work, Softmax<M>& softmax,
                                  const float (&o)[M][D][4], int first_row, int first_column) {
#pragma unroll
    for (int r = 0; r < 2 * M; ++r) {
        const int m = r / 2, half = r % 2, row = first_row + r * 8 + threadIdx.x % 32 / 4;
        const float factor = finish_row(args, work, softmax, m, half, row, first_column == 0);
        store_half(args, work, o[m], half, row, first_column, factor);
    }
}
