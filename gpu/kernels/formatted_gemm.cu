// Tokens times weights in any format of `linear`. Each weight is unpacked in f32.
#include "shared_columns.cuh"
#include "weights.cuh"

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
    const Job job = job_of_block(args);
    const auto [tile, first_row, expert] = job;
    if (expert < 0) return;

    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Sums sums = {};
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
    store_sums(sums, args, job);
}
