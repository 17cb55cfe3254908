// One share of a TurboQuant decode: some query heads of one KV head, and one split of a request's keys.
#pragma once
#include "softmax.cuh"
#include "turboquant.cuh"

// The power of two that brings a query with this largest magnitude to the middle of f16's range.
__device__ inline float query_unit(float largest) { return power_of_two_from(fmaxf(largest / 4096.0f, 1e-30f)); }

struct TurboWork {
    int kv_head, first_head, heads, split, request, start, end;

    __device__ TurboWork(const Args& args, int task, int rows, int tile) {
        const int row_blocks = (args.group + rows - 1) / rows;
        const int first_row = task / args.heads % row_blocks * rows, rest = task / args.heads / row_blocks;
        kv_head = task % args.heads, split = rest % args.splits, request = rest / args.splits;
        first_head = kv_head * args.group + first_row, heads = min(args.group - first_row, rows);
        const int length = load_index(args.seq_lens, request), tiles = (length + tile - 1) / tile;
        start = tiles * split / args.splits * tile, end = min(tiles * (split + 1) / args.splits * tile, length);
    }

    __device__ Bytes locate(const Args& args, int key) const {
        const long long block = load_index(args.block_table, request, key / args.block_size);
        const long long slot = (long long)(key % args.block_size) * args.heads + kv_head;
        return (Bytes)address(args.cache, block, slot * args.slot.bytes);
    }

    // `channel_of(d, column)` says which channel a column of fragment d holds.
    template <int D, typename ChannelOf>
    __device__ void store(const Args& args, Softmax<1>& softmax, const float (&o)[D][4], bool stores_lse,
                          ChannelOf channel_of) const {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = half * 8 + lane / 4;
            const auto total = softmax.finish(0, half, -INFINITY_F32);
            if (row >= heads) continue;
            if (stores_lse && lane % 4 == 0)
                *(float*)address(args.lses, split, request, first_head + row) = total.log2_sum / LOG2_E;
            float* out = (float*)address(args.outs, split, request, first_head + row);
#pragma unroll
            for (int c = 0; c < 2 * D; ++c) {
                const int channel = channel_of(c / 2, lane % 4 * 2 + c % 2);
                if (channel < args.slot.width) out[channel] = o[c / 2][2 * half + c % 2] * total.normaliser;
            }
        }
    }
};
