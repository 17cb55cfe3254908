// W8A8 on a persistent grid. A block takes 128 tokens and 256 rows of weights, and the two blocks of
// a cluster share each copy of the weights. One group of warps produces, and two take 64 tokens each.
//
// The sums of each step must be scaled and added in f32, during which only the other group feeds the tensor
// cores. Any further instruction adds to that wait, so the steps are unrolled.
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "linear.cuh"

constexpr int CLUSTER = 2, TILE_M = 128, TILE_N = 256, TILE_K = 128, STAGES = 4;
// Where a block's shared memory starts. With this known, the operands' descriptors are constants.
constexpr int SHARED_START = 1024;
// A round is so many steps. Their scales come together, and each step's stage is known when compiling.
constexpr int SCALE_STEPS = 8;

typedef float Sums[TILE_N / 8][4];
typedef float Half[TILE_N / 16][4];
// 64 of a warp's results for each of its tokens, on their way out.
typedef SwizzledTile<16> Results;

struct Stage {
    SwizzledTile<TILE_M> a;
    SwizzledTile<TILE_N> w;
};

struct Shared {
    Stage stages[STAGES];
    Results results[8];
    // For each quad of lanes, the scales of its two tokens, times those of the two halves of the weights.
    float4 scales[2][SCALE_STEPS][TILE_M / 2];
    Ring<STAGES, CLUSTER> ring;
    Ring<2> scale_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Calls visit(first_token, first_row, steps).
template <typename Visit>
__device__ inline void for_own_tiles(const Args& args, Visit visit) {
    for_own_tasks<CLUSTER>(args.tiles_m * args.tiles_n, [&](int number) {
        const TilePlace tile = tile_of(number, args.tiles_m, args.tiles_n, args.group);
        visit((tile.m * CLUSTER + blockIdx.x % CLUSTER) * TILE_M, tile.n * TILE_N, (args.depth + TILE_K - 1) / TILE_K);
    });
}

__device__ inline void feed_tiles(Shared& shared, const Args& args, const TensorMap& a, const TensorMap& w) {
    const int own = blockIdx.x % CLUSTER * (TILE_N / CLUSTER);
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        for (int step = 0; step < steps || step % SCALE_STEPS; ++step, ++turn) {
            Barrier& full = shared.ring.claim(turn);
            // Empty stages fill the last round.
            if (step >= steps) {
                full.arrive();
                continue;
            }
            Stage& stage = shared.stages[turn % STAGES];
            full.expect(sizeof stage);
            copy_box<CLUSTER>(stage.w.piece(own, 0), w, full, step * TILE_K, first_row + own);
            copy_box(stage.a.piece(0, 0), a, full, step * TILE_K, first_token);
        }
    });
}

// By two warps. Eight threads take neighbouring steps, whose scales usually lie side by side.
__device__ inline void feed_scales(Shared& shared, const Args& args) {
    const int own_step = threadIdx.x % 8, first_quad = threadIdx.x % 64 / 8;
    unsigned turn = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        const auto block_of = [&](int row) { return unsigned(min(row, args.rows - 1)) / args.block_rows; };
        const unsigned left_block = block_of(first_row), right_block = block_of(first_row + TILE_N / 2);
        for (int first = 0; first < steps; first += SCALE_STEPS, ++turn) {
            const unsigned block = unsigned(min(first + own_step, steps - 1) * TILE_K) / args.block_depth;
            const float left = load_scale(args.w_scale, 0, left_block, block), right = load_scale(args.w_scale, 0, right_block, block);
            // All loads are on their way at once. One after the other, they would take longer than the round.
            float of_tokens[TILE_M / 8];
            const char* from = address(args.a_scale, first_token + first_quad, block);
#pragma unroll
            for (int at = 0; at < TILE_M / 8; ++at, from += 8 * args.a_scale.byte_strides[0]) {
                of_tokens[at] = 8 * at < args.slots - first_token - first_quad ? __ldg((const float*)from) : 0.0f;
            }
            Barrier& full = shared.scale_ring.claim(turn);
#pragma unroll
            for (int warp = 0; warp < 8; ++warp) {
                const float upper = of_tokens[2 * warp], lower = of_tokens[2 * warp + 1];
                shared.scales[turn % 2][own_step][8 * warp + (first_quad ^ own_step)] = {upper * left, lower * left, upper * right, lower * right};
            }
            full.arrive();
        }
    });
}

template <bool HAS_BIAS>
__device__ inline void round_into(Results& results, const Sums& sums, int panel, const Args& args, int first_row) {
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
    for (int n = 8 * panel; n < 8 * panel + 8; n += 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(results.piece(lane % 16, n % 8 + lane / 16)),
                     "r"(pair(n, 0)), "r"(pair(n, 2)), "r"(pair(n + 1, 0)), "r"(pair(n + 1, 2))
                     : "memory");
    }
}

// The results leave by TMA, while the warp goes on to its next tile.
template <bool HAS_BIAS>
__device__ inline void store_tile(Results& results, const Sums& sums, const Args& args, const TensorMap& out, int first_token, int first_row) {
#pragma unroll
    for (int panel = 0; panel < TILE_N / 64; ++panel) {
        await_stored_boxes();
        __syncwarp();
        round_into<HAS_BIAS>(results, sums, panel, args, first_row);
        publish_to_async();
        __syncwarp();
        if (threadIdx.x % 32 == 0) {
            store_box(results.piece(0, 0), out, first_row + 64 * panel, first_token);
            commit_stored_boxes();
        }
    }
    __syncwarp();
}

__device__ inline void add_half(Sums& sums, int half, const Half& part, float upper, float lower) {
#pragma unroll
    for (int i = 0; i < TILE_N / 4; ++i) {
        float& sum = sums[half * TILE_N / 16 + i / 4][i % 4];
        sum += part[i / 4][i % 4] * (i % 4 < 2 ? upper : lower);
        asm volatile("" : "+f"(sum)::"memory");
    }
}

// `steps` is at least 1, and only the first SCALE_STEPS of them are in this round.
template <bool IS_WHOLE>
__device__ inline void multiply_round(Sums& sums, Shared& shared, int warp, unsigned round, int steps) {
    const auto first_a = describe_at(SHARED_START + warp / 4 * 64 * TILE_K), first_w = describe_at(SHARED_START + sizeof(Stage::a));
#pragma unroll(IS_WHOLE ? SCALE_STEPS : 1)
    for (int step = 0; step < (IS_WHOLE ? SCALE_STEPS : steps); ++step) {
        const int offset = step % STAGES * sizeof(Stage);
        Half part;
        const auto start = [&](int half) {
            start_described_dots<TILE_M, TILE_N, TILE_K>(part, advance(first_a, offset), advance(first_w, offset + half * TILE_N / 2 * TILE_K));
        };
        shared.ring.await(step);
        start(0);
        if (step == 0) shared.scale_ring.await(round);
        const float4 scales = shared.scales[round % 2][step][threadIdx.x / 4 - 32 ^ step];
        await_product(part);
        add_half(sums, 0, part, scales.x, scales.y);
        start(1);
        await_product(part);
        shared.ring.release(step);
        add_half(sums, 1, part, scales.z, scales.w);
    }
    shared.scale_ring.release(round);
    for (int step = steps; !IS_WHOLE && step < SCALE_STEPS; ++step) shared.ring.await(step), shared.ring.release(step);
}

__device__ inline void consume(Shared& shared, const Args& args, const TensorMap& out) {
    const int warp = warp_index() - 4;
    unsigned round = 0;
    for_own_tiles(args, [&](int first_token, int first_row, int steps) {
        Sums sums = {};
#pragma unroll 1
        for (; steps >= SCALE_STEPS; steps -= SCALE_STEPS) multiply_round<true>(sums, shared, warp, round++, steps);
        if (steps > 0) multiply_round<false>(sums, shared, warp, round++, steps);
        if (args.bias.data) store_tile<true>(shared.results[warp], sums, args, out, first_token + 16 * warp, first_row);
        else store_tile<false>(shared.results[warp], sums, args, out, first_token + 16 * warp, first_row);
    });
    await_stored_boxes();
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    hopper_fp8_gemm(const __grid_constant__ Args args, const __grid_constant__ TensorMap a,
                    const __grid_constant__ TensorMap w, const __grid_constant__ TensorMap out) {
    Shared& shared = shared_storage<Shared>();
    if (shared_address(&shared) % (1 << 18) != SHARED_START) __trap();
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
