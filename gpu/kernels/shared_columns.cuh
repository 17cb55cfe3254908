// The frame of the products with formatted weights, for a dense layer or for experts. A block takes TILE_TOKENS
// tokens and TILE_ROWS rows of weights, and its WARPS warps share out the columns, 128 at a time.
//
// A product may take its terms in any order that both operands agree on. So each lane reads a run of 32
// neighbouring columns straight from memory, and unpacks it in registers, without any shuffle.
#pragma once
#include "mma.cuh"
#include "tensor.cuh"

constexpr int TILE_TOKENS = 16, TILE_ROWS = 32, WARPS = 4;
constexpr int FRAGMENTS_M = TILE_TOKENS / 8, FRAGMENTS_N = TILE_ROWS / 16;

typedef float Sums[FRAGMENTS_N][FRAGMENTS_M][4];

struct Job {
    int tile, first_row;
    // It is -1 for a tile that holds only padding.
    int expert;
};

__device__ inline Job job_of_block(const Args& args) {
    const int row_tiles = (args.w.rows + TILE_ROWS - 1) / TILE_ROWS, tile = blockIdx.x / row_tiles;
    const int expert = args.expert_ids.data ? ((const int*)args.expert_ids.data)[tile] : 0;
    return {tile, int(blockIdx.x % row_tiles * TILE_ROWS), expert};
}

// The row of `out` for a token of the tile. -1 is padding.
__device__ inline int slot_of(const Args& args, int tile, int token) {
    const int place = tile * TILE_TOKENS + token;
    const int slot = args.sorted_ids.data ? ((const int*)args.sorted_ids.data)[place] : place;
    return slot < args.slots ? slot : -1;
}

// Adds up the sums of the warps, and writes the tile.
__device__ inline void store_sums(const Sums& sums, const Args& args, const Job& job) {
    // The pitch spreads the tokens over the banks.
    __shared__ float of_warp[WARPS][TILE_TOKENS][TILE_ROWS + 4];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS_M * FRAGMENTS_N; ++i) {
        const int n = i / 4 / FRAGMENTS_M, m = i / 4 % FRAGMENTS_M;
        of_warp[warp][8 * m + lane % 4 * 2 + i % 2][16 * n + lane / 4 + i / 2 % 2 * 8] = sums[n][m][i % 4];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < TILE_TOKENS * TILE_ROWS; at += 32 * WARPS) {
        const int token = at / TILE_ROWS, row = job.first_row + at % TILE_ROWS;
        const int slot = slot_of(args, job.tile, token);
        // Padding comes last in a tile.
        if (slot < 0) break;
        if (row >= args.w.rows) continue;
        float sum = 0.0f;
        for (int part = 0; part < WARPS; ++part) sum += of_warp[part][token][at % TILE_ROWS];
        if (args.bias.data) sum += load(args.bias, job.expert, row);
        if (args.topk_weights.data) sum *= load(args.topk_weights, slot / args.top_k, slot % args.top_k);
        store(sum, args.out, slot, row);
    }
}
