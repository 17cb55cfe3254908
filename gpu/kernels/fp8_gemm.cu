// W8A8 in tiles of 128 x 128 x 128 on FP8 tensor cores. Each tile's sum is scaled and added in f32.
#include "fp8_mma.cuh"
#include "linear.cuh"

constexpr int TILE = 128, STAGES = 3, THREADS = 256;

struct Stage {
    SwizzledTile<TILE> a, w;
};
static_assert(STAGES * sizeof(Stage) + 1024 <= SHARED_BYTES);

extern "C" __global__ __launch_bounds__(THREADS) void fp8_gemm(const Args args) {
    extern __shared__ char shared[];
    Stage* stages = (Stage*)(shared + (1024 - shared_address(shared) % 1024) % 1024);
    const TilePlace tile = tile_of(blockIdx.x, args.tiles_m, args.tiles_n, args.group);
    const int first_token = tile.m * TILE, first_row = tile.n * TILE, steps = (args.depth + TILE - 1) / TILE;

    const auto start_loading = [&](int step) {
        if (step < steps) {
            const int k = step * TILE;
            load_fp8_tile<THREADS>(stages[step % STAGES].a, args.depth - k, [&](int at) {
                return first_token + at < args.slots ? address(args.a, first_token + at, k) : nullptr;
            });
            load_fp8_tile<THREADS>(stages[step % STAGES].w, args.depth - k, [&](int at) {
                return first_row + at < args.rows ? address(args.w, 0, first_row + at, k) : nullptr;
            });
        }
        commit_copies();
    };
    for (int step = 0; step < STAGES - 1; ++step) start_loading(step);

    const int lane = threadIdx.x % 32, token = first_token + threadIdx.x / 32 * 16 + lane / 4;
    float sums[2][8][4] = {};
    for (int step = 0; step < steps; ++step) {
        const int block = step * TILE / args.block_depth;
        const float w_scale = load_scale(args.w_scale, 0, first_row / args.block_rows, block);
        float scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half)
            scales[half] = load_scale(args.a_scale, min(token + 8 * half, args.slots - 1), block) * w_scale;

        await_fp8_tiles<STAGES - 2>();
        start_loading(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            float part[8][4];
            multiply_fp8(part, stage.a, threadIdx.x / 128 * 64, stage.w, side * 64);
#pragma unroll
            for (int i = 0; i < 32; ++i) sums[side][i / 4][i % 4] += part[i / 4][i % 4] * scales[i % 4 / 2];
        }
    }

#pragma unroll
    for (int i = 0; i < 64; ++i) {
        const int at = token + i % 4 / 2 * 8, row = first_row + i / 4 * 8 + lane % 4 * 2 + i % 2;
        if (at < args.slots && row < args.rows)
            store_biased(sums[i / 32][i / 4 % 8][i % 4], args.bias, args.out, at, row);
    }
}
