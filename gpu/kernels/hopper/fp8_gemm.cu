// W8A8 on a persistent grid. A block takes 256 tokens and 128 rows of weights, and the two blocks of
// a cluster share each copy of the tokens. One group of warps produces, and two take 128 tokens each:
// while one scales a step's sums and adds them in f32, the other has the tensor cores.
#include "hopper/roles.cuh"
#include "hopper/store_row.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "linear.cuh"

constexpr int CLUSTER = 2, TILE_M = 256, TILE_N = 128, TILE_K = 128, STAGES = 4;

struct Stage {
    SwizzledTile<TILE_M> a;
    SwizzledTile<TILE_N> w;
    // Each token's scale, times that of the weights.
    float scales[TILE_M];
};

struct Shared {
    Stage stages[STAGES];
    Ring<STAGES, CLUSTER> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Calls visit(first_token, first_row, steps).
template <typename Visit>
__device__ inline void for_own_tiles(const Args& args, Visit visit) {
    for_own_tasks<CLUSTER>(args.tiles_m * args.tiles_n, [&](int number) {
        const TilePlace tile = tile_of(number, args.tiles_m, args.tiles_n, args.group);
        visit(tile.m * TILE_M, (tile.n * CLUSTER + blockIdx.x % CLUSTER) * TILE_N, (args.depth + TILE_K - 1) / TILE_K);
    });
}

__device__ inline void produce(Shared& shared, const Args& args, const TensorMap& a, const TensorMap& w) {
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        const int row_block = min(first_row, args.rows - 1) / args.block_rows;
        for (int step = 0; step < steps; ++step, ++turn) {
            const int block = step * TILE_K / args.block_depth;
            const auto scale_of = [&](int at) { return load_scale(args.a_scale, min(first_token + at, args.slots - 1), block); };
            const float w_scale = load_scale(args.w_scale, 0, row_block, block);
            const float low = scale_of(threadIdx.x), high = scale_of(threadIdx.x + 128);

            Barrier& full = shared.ring.claim(turn);
            Stage& stage = shared.stages[turn % STAGES];
            if (threadIdx.x == 0) {
                const int own = blockIdx.x % CLUSTER * (TILE_M / CLUSTER);
                full.expect(sizeof stage.a + sizeof stage.w);
                copy_box<CLUSTER>(stage.a.piece(own, 0), a, full, step * TILE_K, first_token + own);
                copy_box(stage.w.piece(0, 0), w, full, step * TILE_K, first_row);
            }
            stage.scales[threadIdx.x] = low * w_scale, stage.scales[threadIdx.x + 128] = high * w_scale;
            full.arrive();
        }
    });
}

__device__ inline void store_token(const Args& args, int token, int first_row, const float (&sums)[TILE_N / 8][4],
                                   int half) {
    const auto pair = [](float low, float high) { return IS_BF16 ? pack_bf16(low, high) : pack_f16(low, high); };
    char* out = token < args.slots ? address(args.out, token) : nullptr;
    if (!args.bias.data) {
        return store_row<TILE_N / 8>(out, first_row, args.rows,
                                     [&](int n) { return pair(sums[n][2 * half], sums[n][2 * half + 1]); });
    }
    store_row<TILE_N / 8>(out, first_row, args.rows, [&](int n) {
        const int row = min(first_row + 8 * n, args.rows - 8) + threadIdx.x % 4 * 2;
        const auto biased = [&](int c) {
            const unsigned short bias = *(const unsigned short*)address(args.bias, row + c);
            return round_to(sums[n][2 * half + c], IS_BF16 ? BF16 : F16) + (IS_BF16 ? from_bf16(bias) : from_f16(bias));
        };
        return pair(biased(0), biased(1));
    });
}

__device__ inline void consume(Shared& shared, const Args& args) {
    const int warp = warp_index() - 4, group_token = warp / 4 * 128;
    const int token = group_token + warp % 4 * 16 + threadIdx.x % 32 / 4;
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        float sums[2][TILE_N / 8][4] = {};
        for (int step = 0; step < steps; ++step, ++turn) {
            shared.ring.await(turn);
            const Stage& stage = shared.stages[turn % STAGES];
#pragma unroll
            for (int side = 0; side < 2; ++side) {
                float part[TILE_N / 8][4];
                start_dots(part, stage.a, group_token + 64 * side, stage.w);
                const float scales[2] = {stage.scales[token + 64 * side], stage.scales[token + 64 * side + 8]};
                await_product(part);
                if (side == 1) shared.ring.release(turn);
#pragma unroll
                for (int i = 0; i < TILE_N / 2; ++i) sums[side][i / 4][i % 4] += part[i / 4][i % 4] * scales[i % 4 / 2];
                pin(sums[side]);
            }
        }
#pragma unroll
        for (int r = 0; r < 4; ++r) store_token(args, first_token + token + r / 2 * 64 + r % 2 * 8, first_row, sums[r / 2], r % 2);
    });
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    hopper_fp8_gemm(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                    const __grid_constant__ TensorMap w) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    if (threadIdx.x == 0) shared.ring.init(1 + 128, 8);
    sync_blocks<CLUSTER>();
    if (warp_index() < 4) {
        shrink_registers<40>();
        produce(shared, args, a, w);
    } else {
        grow_registers<232>();
        consume(shared, args);
    }
    sync_blocks<CLUSTER>();
}
