// One block's share of sparse attention: BLOCK_HEADS heads of one query row, and one split of its lists.
#pragma once
#include "packed.cuh"
#include "sparse_finish.cuh"

// Of one list.
struct Stretch {
    int start, end;

    __device__ int tiles() const { return max(end - start + BLOCK_KEYS - 1, 0) / BLOCK_KEYS; }
};

// `offset` entries of another list come before this one. `end` is a word of shared memory.
__device__ inline Stretch stretch_of(const Args& args, const Tensor& indices, const Tensor& lengths,
                                     int width, int offset, int row, int split, int& end) {
    int length = min(width, (split + 1) * args.split_entries - offset);
    if (lengths.data) length = max(min(load_index(lengths, row), (long long)length), 0LL);
    if (args.stops) {
        if (threadIdx.x == 0) end = length;
        __syncthreads();
        for (int entry = threadIdx.x; entry < length; entry += THREADS) {
            if (load_index(indices, row, entry) < 0) atomicMin(&end, entry);
        }
        __syncthreads();
        length = end;
    }
    return {max(split * args.split_entries - offset, 0), length};
}

// A dead entry has null codes.
__device__ inline PackedRow locate_if_live(const Packed& cache, long long slot) {
    return slot >= 0 && slot < cache.slots ? locate(cache, slot) : PackedRow{};
}

// An entry of a list as it is stored. Only `slot` waits for the load.
struct ListEntry {
    int low, high;
    bool is_wide;

    __device__ long long slot() const { return is_wide ? (long long)high << 32 | unsigned(low) : low; }
};

struct Share {
    int first_head, split, row, first_tiles, tiles;
    Stretch first, extra;

    // The whole block takes part. `ends` are two words of shared memory.
    __device__ Share(const Args& args, int* ends) {
        const int head_blocks = (args.heads + BLOCK_HEADS - 1) / BLOCK_HEADS;
        first_head = blockIdx.x % head_blocks * BLOCK_HEADS;
        split = blockIdx.x / head_blocks % args.splits, row = blockIdx.x / head_blocks / args.splits;
        first = stretch_of(args, args.indices, args.lengths, args.entries, 0, row, split, ends[0]);
        extra = stretch_of(args, args.extra_indices, args.extra_lengths, args.extra_entries, args.entries, row,
                           split, ends[1]);
        first_tiles = first.tiles(), tiles = first_tiles + extra.tiles();
    }

    __device__ const Packed& cache(const Args& args, int tile) const {
        return tile < first_tiles ? args.kv : args.extra_kv;
    }

    // Its slot is -1 past the end of the share.
    __device__ ListEntry entry(const Args& args, int tile, int key) const {
        const bool in_first = tile < first_tiles;
        const Stretch stretch = in_first ? first : extra;
        const Tensor& indices = in_first ? args.indices : args.extra_indices;
        const int place = stretch.start + (in_first ? tile : tile - first_tiles) * BLOCK_KEYS + key;
        const int* words = (const int*)address(indices, row, place);
        ListEntry entry = {-1, -1, indices.dtype == I64};
        if (place < stretch.end) entry.low = words[0], entry.high = words[entry.is_wide];
        return entry;
    }

    // Null for a head that does not exist.
    __device__ char* out(const Args& args, int head) const {
        if (head >= args.heads) return nullptr;
        return args.splits > 1 ? address(args.partial_out, row, split, head) : address(args.out, row, head);
    }

    // Returns the factor of the head's sums, and stores its summaries if the warp is the one that `stores`.
    __device__ float finish(const Args& args, int head, Softmax<1>& softmax, int half, float lane_top,
                            bool stores) const {
        const auto total = softmax.finish(0, half, -INFINITY_F32);
        const float top = quad_max(lane_top);
        if (head >= args.heads) return 0.0f;
        stores &= threadIdx.x % 4 == 0;
        if (args.splits == 1) return total.normaliser * finish_row(args, row, head, total.log2_sum, top, stores);
        if (stores) {
            *(float*)address(args.partial_lse, row, split, head) = total.log2_sum;
            *(float*)(out(args, head) + 2 * args.v_dim) = top;
        }
        return total.normaliser;
    }
};
