// W8A8 on a persistent grid. A block takes 256 tokens and 128 rows of weights, and the two blocks of
// a cluster share each copy of the tokens. One group of warps produces, and two take 128 tokens each:
// while one scales a step's sums and adds them in f32, the other has the tensor cores.
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "linear.cuh"

constexpr int CLUSTER = 2, TILE_M = 256, TILE_N = 128, TILE_K = 128, STAGES = 3;
// The scales of so many steps come together, so that no step waits for a load of its own.
constexpr int SCALE_STEPS = 8;

typedef float Sums[TILE_N / 8][4];
// A warp's results for 16 tokens, on their way out.
typedef SwizzledTile<16, 2 * TILE_N> Results;

struct Stage {
    SwizzledTile<TILE_M> a;
    SwizzledTile<TILE_N> w;
};

struct Shared {
    Stage stages[STAGES];
    Results results[8][2];
    // For each quad of lanes, the scales of its four tokens, times that of the weights.
    float4 scales[2][SCALE_STEPS][TILE_M / 4];
    Ring<STAGES, CLUSTER, Readers::TENSOR_CORES> ring;
    Ring<2> scale_ring;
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

__device__ inline void feed_tiles(Shared& shared, const Args& args, const TensorMap& a, const TensorMap& w) {
    const int own = blockIdx.x % CLUSTER * (TILE_M / CLUSTER);
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        for (int step = 0; step < steps; ++step, ++turn) {
            Barrier& full = shared.ring.claim(turn);
            Stage& stage = shared.stages[turn % STAGES];
            full.expect(sizeof stage);
            copy_box<CLUSTER>(stage.a.piece(own, 0), a, full, step * TILE_K, first_token + own);
            copy_box(stage.w.piece(0, 0), w, full, step * TILE_K, first_row);
        }
    });
}

// By two warps. Each thread serves one quad of the consumers.
__device__ inline void feed_scales(Shared& shared, const Args& args) {
    const int quad = threadIdx.x % 64, token = quad / 32 * 128 + quad / 8 % 4 * 16 + quad % 8;
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        const int row_block = min(first_row, args.rows - 1) / args.block_rows;
        for (int first = 0; first < steps; first += SCALE_STEPS, ++turn) {
            Barrier& full = shared.scale_ring.claim(turn);
#pragma unroll 1
            for (int step = first; step < min(first + SCALE_STEPS, steps); ++step) {
                const int block = step * TILE_K / args.block_depth;
                const float w_scale = load_scale(args.w_scale, 0, row_block, block);
                const auto scale_of = [&](int later) {
                    return load_scale(args.a_scale, min(first_token + token + later, args.slots - 1), block) * w_scale;
                };
                shared.scales[turn % 2][step - first][quad] = {scale_of(0), scale_of(8), scale_of(64), scale_of(72)};
            }
            full.arrive();
        }
    });
}

template <bool HAS_BIAS>
__device__ inline void round_into(Results& results, const Sums& sums, const Args& args, int first_row) {
    const int lane = threadIdx.x % 32;
    const auto value = [&](int n, int at) {
        if (!HAS_BIAS) return sums[n][at];
        const int row = min(first_row + 8 * n, args.rows - 8) + lane % 4 * 2 + at % 2;
        const unsigned short bias = *(const unsigned short*)address(args.bias, row);
        return round_to(sums[n][at], IS_BF16 ? BF16 : F16) + (IS_BF16 ? from_bf16(bias) : from_f16(bias));
    };
    const auto pair = [&](int n, int at) {
        return IS_BF16 ? pack_bf16(value(n, at), value(n, at + 1)) : pack_f16(value(n, at), value(n, at + 1));
    };
#pragma unroll
    for (int n = 0; n < TILE_N / 8; n += 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(results.piece(lane % 16, n + lane / 16)),
                     "r"(pair(n, 0)), "r"(pair(n, 2)), "r"(pair(n + 1, 0)), "r"(pair(n + 1, 2))
                     : "memory");
    }
}

// The results leave by TMA, while the warp goes on to its next tile.
__device__ inline void store_tile(Results (&results)[2], const Sums (&sums)[2], const Args& args, const TensorMap& out,
                                  int first_token, int first_row) {
    await_stored_boxes();
    __syncwarp();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
        if (args.bias.data) round_into<true>(results[side], sums[side], args, first_row);
        else round_into<false>(results[side], sums[side], args, first_row);
    }
    publish_to_async();
    __syncwarp();
    if (threadIdx.x % 32 != 0) return;
#pragma unroll
    for (int at = 0; at < 4; ++at) store_box(results[at / 2].piece(0, at % 2 * 8), out, first_row + at % 2 * 64, first_token + at / 2 * 64);
}

__device__ inline void consume(Shared& shared, const Args& args, const TensorMap& out) {
    const int warp = warp_index() - 4, group_token = warp / 4 * 128;
    const auto first_a = describe(shared.stages[0].a, group_token), first_w = describe(shared.stages[0].w, 0);
    unsigned turn = 0, scale_turn = 0, stage_offset = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        Sums sums[2] = {};
        shared.ring.await(turn);
        for (int first = 0; first < steps; first += SCALE_STEPS, ++scale_turn) {
            shared.scale_ring.await(scale_turn);
#pragma unroll 1
            for (int step = 0; step < min(SCALE_STEPS, steps - first); ++step, ++turn) {
                const auto a_at = advance(first_a, stage_offset), w_at = advance(first_w, stage_offset);
#pragma unroll
                for (int side = 0; side < 2; ++side) {
                    Sums part;
                    start_described_dots<TILE_M, TILE_N, TILE_K>(part, advance(a_at, side * 64 * TILE_K), w_at);
                    // All that can be done while the product runs is done here.
                    const float2 scales = ((const float2*)&shared.scales[scale_turn % 2][step][threadIdx.x / 4 - 32])[side];
                    if (side == 1) {
                        stage_offset = stage_offset == (STAGES - 1) * sizeof(Stage) ? 0 : stage_offset + sizeof(Stage);
                        if (first + step + 1 < steps) shared.ring.await(turn + 1);
                    }
                    await_product(part);
                    if (side == 1) shared.ring.release(turn);
#pragma unroll
                    for (int i = 0; i < TILE_N / 2; ++i) sums[side][i / 4][i % 4] += part[i / 4][i % 4] * (i % 4 < 2 ? scales.x : scales.y);
                    pin(sums[side]);
                }
            }
            shared.scale_ring.release(scale_turn);
        }
        store_tile(shared.results[warp], sums, args, out, first_token + group_token + warp % 4 * 16, first_row);
        __syncwarp();
    });
    await_stored_boxes();
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    hopper_fp8_gemm(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                    const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap out) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    if (threadIdx.x == 0) shared.ring.init(1, 8), shared.scale_ring.init(64, 8);
    sync_blocks<CLUSTER>();
    if (warp_index() < 4) {
        shrink_registers<40>();
        if (warp_index() >= 2) feed_scales(shared, args);
        else if (threadIdx.x == 0) feed_tiles(shared, args, a, w);
        __syncwarp();
    } else {
        grow_registers<232>();
        consume(shared, args, out);
    }
    sync_blocks<CLUSTER>();
}
