// The indexer's logits. A block takes one query row and BLOCK_COLUMNS keys.
//
// The keys are the rows of each product and the heads its columns, so a key's sum over the heads
// stays within four lanes.
#include "packed.cuh"
#include "positions.cuh"
#if IS_FP8
#include "fp8_mma.cuh"
#else
#include "tile.cuh"
#endif

constexpr int THREADS = 128, TILE = 64, DEPTH = 128;

#if IS_FP8
typedef SwizzledTile<TILE> Operand;
#else
typedef Tile<TILE, DEPTH> Operand;
#endif

struct Shared {
    Operand q, k[2];
    // Of the tile in use, the one on its way, and the one after. An invisible key is null.
    const char* keys[3][TILE];
    const char* heads[TILE];
    float scales[3][TILE];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

__device__ inline void load_operand(Operand& tile, const char* const (&rows)[TILE], int dtype, int width) {
#if IS_FP8
    load_fp8_tile<THREADS>(tile, width, [&](int row) { return rows[row]; });
#else
    load_tile<THREADS, true>(tile, rows, dtype, width);
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS) indexer(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int thread = threadIdx.x, lane = thread % 32;
    const int blocks_in_row = (args.window.columns + BLOCK_COLUMNS - 1) / BLOCK_COLUMNS;
    const int row = blockIdx.x / blocks_in_row, first = blockIdx.x % blocks_in_row * BLOCK_COLUMNS;
    const int last = min(first + BLOCK_COLUMNS, args.window.columns);
    const Span visible = visible_columns(args.window, row);
    const int start = max(first, visible.start), end = min(last, visible.start + visible.length);
    for (int column = first + thread; column < last; column += THREADS) {
        if (column < start || column >= end) *(float*)address(args.logits, row, column) = -INFINITY_F32;
    }
    if (start >= end) return;

    const int tiles = (end - start + TILE - 1) / TILE;
    const auto find_keys = [&](int tile) {
        if (thread >= TILE) return;
        const int column = start + tile * TILE + thread;
        const long long slot = column < end ? slot_of(args.map, row, column) : -1;
        const PackedRow key = slot >= 0 ? locate(args.k, slot) : PackedRow{};
        const float scale = slot < 0            ? 0.0f
                            : args.k.coded      ? *(const float*)key.scales
                            : args.k_scale.data ? load(args.k_scale, slot)
                                                : 1.0f;
        shared.keys[tile % 3][thread] = key.codes;
        shared.scales[tile % 3][thread] = scale * args.scale;
    };
    const int key_type = args.k.coded ? E4M3 : args.k.pages.dtype;
    if (thread < TILE) shared.heads[thread] = thread < args.heads ? address(args.q, row, thread) : nullptr;
    find_keys(0);
    find_keys(1);
    __syncthreads();
    load_operand(shared.q, shared.heads, args.q.dtype, args.k.width);
    load_operand(shared.k[0], shared.keys[0], key_type, args.k.width);

    float weights[TILE / 8][2];
#pragma unroll
    for (int c = 0; c < TILE / 4; ++c) {
        const int head = c / 2 * 8 + lane % 4 * 2 + c % 2;
        weights[c / 2][c % 2] = head < args.heads ? load(args.weights, row, head) : 0.0f;
    }

    for (int tile = 0; tile < tiles; ++tile) {
#if IS_FP8
        await_fp8_tiles();
#else
        await_tiles();
#endif
        if (tile + 1 < tiles)
            load_operand(shared.k[(tile + 1) % 2], shared.keys[(tile + 1) % 3], key_type, args.k.width);
        find_keys(tile + 2);

        float dots[1][TILE / 8][4] = {};
#if IS_FP8
        multiply_fp8(dots[0], shared.k[tile % 2], 0, shared.q, 0);
#else
        multiply_keys<DEPTH, DEPTH + 8>(dots, &shared.k[tile % 2].at[thread / 32 * 16][0],
                                        &shared.q.at[0][0]);
#endif
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float sum = 0.0f;
#pragma unroll
            for (int c = 0; c < TILE / 4; ++c)
                sum += weights[c / 2][c % 2] * fmaxf(dots[0][c / 2][2 * half + c % 2], 0.0f);
            sum += __shfl_xor_sync(~0u, sum, 1);
            sum += __shfl_xor_sync(~0u, sum, 2);
            const int key = thread / 32 * 16 + half * 8 + lane / 4, column = start + tile * TILE + key;
            if (lane % 4 == 0 && column < end) {
                const float logit =
                    shared.keys[tile % 3][key] ? sum * shared.scales[tile % 3][key] : -INFINITY_F32;
                *(float*)address(args.logits, row, column) = logit;
            }
        }
    }
}
