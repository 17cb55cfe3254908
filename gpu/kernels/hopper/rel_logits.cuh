// One warp's relative logits for a tile of keys. Each row needs a run that starts anywhere and goes
// backwards, so the aligned pieces around it pass through shared memory.
#pragma once
#include "scores.cuh"

struct alignas(16) StagedRelLogits {
    static constexpr int PIECES = BLOCK_KEYS / 8 + 1;
    Element at[16][8 * PIECES];

    // Starts the copy. Distances outside the extent become zero.
    __device__ void fetch(const Args& args, const Row* rows, int first_key) {
        static_assert(PIECES <= 16, "half a warp copies a row");
        const int piece = threadIdx.x % 16;
        if (piece >= PIECES) return;
#pragma unroll
        for (int pair = 0; pair < 16; pair += 2) {
            const int r = pair + threadIdx.x % 32 / 16;
            const Row row = rows[r];
            const int distance = (nearest(row, first_key) & -8) + 8 * piece;
            copy_async(shared_address(&at[r][8 * piece]), (const char*)(row.rel_logits + distance),
                       unsigned(distance) < unsigned(args.extent));
        }
    }

    template <int N>
    __device__ void add_to(float (&s)[1][N][4], float scale, const Row* rows, int first_key) const {
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int r = 8 * half + threadIdx.x % 32 / 4;
            const Element* own = &at[r][(nearest(rows[r], first_key) & 7) + BLOCK_KEYS - 1 - threadIdx.x % 4 * 2];
#pragma unroll
            for (int c = 0; c < 2 * N; ++c) {
                float& score = s[0][c / 2][2 * half + c % 2];
                score = fmaf(score, scale, widen(own[-(c / 2 * 8 + c % 2)]));
            }
        }
        __syncwarp();
    }

private:
    __device__ static int nearest(const Row& row, int first_key) {
        return row.position - (first_key + BLOCK_KEYS - 1);
    }
};
