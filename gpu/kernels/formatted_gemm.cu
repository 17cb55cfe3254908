// Tokens times weights in any format of `linear`, for a dense layer or for experts. A block takes 16 tokens
// and 32 rows of weights, and its warps share out the columns.
//
// A product may take its terms in any order that both operands agree on. So each lane reads a run of 32
// neighbouring columns straight from memory, and unpacks it in registers, without any shuffle.
#include "mma.cuh"
#include "weights.cuh"

constexpr int WARPS = 4, TILE_TOKENS = 16, TILE_ROWS = 32;
constexpr int FRAGMENTS_M = TILE_TOKENS / 8, FRAGMENTS_N = TILE_ROWS / 16;

// The row of `out` for a token of the tile. -1 is padding.
__device__ inline int slot_of(const Args& args, int tile, int token) {
    const int place = tile * TILE_TOKENS + token;
    const int slot = args.sorted_ids.data ? load_index(args.sorted_ids, place) : place;
    return slot < args.slots ? slot : -1;
}

// A run of 32 activations as 16 pairs, with zeros past the row's end.
__device__ inline void load_run(unsigned (&pairs)[16], const Args& args, int slot, int first) {
    const int source = slot / args.slots_per_row, count = slot < 0 ? 0 : args.w.depth - first;
    if (args.has_aligned_tokens && count >= 32) {
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const uint4 eight = *(const uint4*)address(args.a, source, first + 8 * at);
            pairs[4 * at] = eight.x, pairs[4 * at + 1] = eight.y, pairs[4 * at + 2] = eight.z, pairs[4 * at + 3] = eight.w;
        }
        return;
    }
    const auto code = [&](int at) -> unsigned { return at < count ? *(const Element*)address(args.a, source, first + at) : 0; };
#pragma unroll
    for (int at = 0; at < 16; ++at) pairs[at] = code(2 * at) | code(2 * at + 1) << 16;
}

// `upper` and `lower` are runs of the two rows that a lane has in a fragment.
__device__ inline void multiply_runs(float (&c)[FRAGMENTS_M][4], const float (&upper)[32], const float (&lower)[32],
                                     const unsigned (&tokens)[FRAGMENTS_M][16]) {
#pragma unroll
    for (int at = 0; at < 32; at += 4) {
        const unsigned w[4] = {pack(upper[at], upper[at + 1]), pack(lower[at], lower[at + 1]),
                               pack(upper[at + 2], upper[at + 3]), pack(lower[at + 2], lower[at + 3])};
#pragma unroll
        for (int m = 0; m < FRAGMENTS_M; ++m) mma(c[m], w, tokens[m][at / 2], tokens[m][at / 2 + 1]);
    }
}

// Tensor cores would round f32 activations, so these sums are made one term at a time, in the same places.
__device__ inline void multiply_in_f32(float (&c)[FRAGMENTS_M][4], const float (&upper)[32], const float (&lower)[32],
                                       const Args& args, int tile, int first) {
#pragma unroll 1
    for (int token = 0; token < TILE_TOKENS; ++token) {
        const int slot = slot_of(args, tile, token);
        if (slot < 0) break;
        float sums[2] = {};
#pragma unroll
        for (int at = 0; at < 32; ++at) {
            const float x = first + at < args.w.depth ? *(const float*)address(args.a, slot / args.slots_per_row, first + at) : 0.0f;
            sums[0] += upper[at] * x, sums[1] += lower[at] * x;
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            sums[half] += __shfl_xor_sync(~0u, sums[half], 1);
            sums[half] += __shfl_xor_sync(~0u, sums[half], 2);
        }
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS_M; ++i) {
            if (token == i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2) c[i / 4][i % 4] += sums[i / 2 % 2];
        }
    }
}

extern "C" __global__ __launch_bounds__(32 * WARPS) void formatted_gemm(const __grid_constant__ Args args) {
    __shared__ float of_warp[WARPS][TILE_TOKENS][TILE_ROWS];
    const int row_tiles = (args.w.rows + TILE_ROWS - 1) / TILE_ROWS;
    const int tile = blockIdx.x / row_tiles, first_row = blockIdx.x % row_tiles * TILE_ROWS;
    const int expert = args.expert_ids.data ? load_index(args.expert_ids, tile) : 0;
    if (expert < 0) return;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float sums[FRAGMENTS_N][FRAGMENTS_M][4] = {};
#pragma unroll 1
    for (int k = 128 * warp; k < args.w.depth; k += 128 * WARPS) {
        const int first = k + lane % 4 * 32;
        unsigned tokens[FRAGMENTS_M][16];
#pragma unroll
        for (int m = 0; m < FRAGMENTS_M * !IS_F32; ++m) load_run(tokens[m], args, slot_of(args, tile, 8 * m + lane / 4), first);
#pragma unroll
        for (int n = 0; n < FRAGMENTS_N; ++n) {
            // A row past the end repeats the last one, and is not stored.
            const int row = first_row + 16 * n + lane / 4, last = args.w.rows - 1;
            float upper[32], lower[32];
            unpack_run(upper, args.w, expert, min(row, last), first);
            unpack_run(lower, args.w, expert, min(row + 8, last), first);
            __syncwarp();
            if (IS_F32) multiply_in_f32(sums[n], upper, lower, args, tile, first);
            else multiply_runs(sums[n], upper, lower, tokens);
        }
    }

#pragma unroll
    for (int i = 0; i < 4 * FRAGMENTS_M * FRAGMENTS_N; ++i) {
        const int n = i / 4 / FRAGMENTS_M, m = i / 4 % FRAGMENTS_M;
        of_warp[warp][8 * m + lane % 4 * 2 + i % 2][16 * n + lane / 4 + i / 2 % 2 * 8] = sums[n][m][i % 4];
    }
    __syncthreads();
    const int row = first_row + lane;
    for (int token = warp; token < TILE_TOKENS; token += WARPS) {
        const int slot = slot_of(args, tile, token);
        if (slot < 0 || row >= args.w.rows) continue;
        float sum = 0.0f;
        for (int part = 0; part < WARPS; ++part) sum += of_warp[part][token][lane];
        if (args.bias.data) sum += load(args.bias, expert, row);
        if (args.topk_weights.data) sum *= load(args.topk_weights, slot / args.top_k, slot % args.top_k);
        store(sum, args.out, slot, row);
    }
}
