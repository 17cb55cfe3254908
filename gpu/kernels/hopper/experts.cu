// W8A8 for experts, on a persistent grid. A task is TILE_M sorted tokens and 128 rows of their expert's weights.
//
// The weights are the rows of each product and the tokens its columns, so a tile may have few tokens. One
// group of warps fetches, and two take 64 rows each.
#include "hopper/roles.cuh"
#include "hopper/store_row.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "linear.cuh"
#include "overlap.cuh"

constexpr int TILE_N = 128, TILE_K = 128, STAGES = TILE_M > 64 ? 5 : 4;
// With few tokens a block needs few registers. It leaves the rest to the launches before and after it,
// which can then be set up while it runs.
constexpr bool IS_LIGHT = TILE_M == 16;

typedef float Sums[TILE_M / 8][4];

struct Stage {
    SwizzledTile<TILE_N> w;
    SwizzledTile<TILE_M> a;
    float a_scales[TILE_M];
    // Only the last step of a task has these: each token's routing weight, and its row of `out`.
    float weights[TILE_M];
    int slots[TILE_M];
    float w_scale;
};

struct Shared {
    Stage stages[STAGES];
    Ring<STAGES> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Calls visit(tile, first_row, steps).
template <typename Visit>
__device__ inline void for_own_tiles(const Args& args, Visit visit) {
    const int tasks = uniform(*(const int*)args.num_padded.data) / TILE_M * args.tiles_n;
    for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
        visit(task / args.tiles_n, task % args.tiles_n * TILE_N, (args.depth + TILE_K - 1) / TILE_K);
    }
}

// Starts a copy of one f32. If it does not exist, nothing is read and zero arrives.
__device__ inline void copy_float(float& to, const char* from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&to)), "l"(from), "r"(exists ? 4 : 0) : "memory");
}

// Eight threads copy a token's codes, and one its scale.
__device__ inline void produce(Shared& shared, const Args& args, const TensorMap& w) {
    constexpr int CODE_TURNS = TILE_M / 16, SCALE_TURNS = (TILE_M + 127) / 128;
    const int piece = threadIdx.x % 8;
    unsigned turn = 0;
    for_own_tiles(args, [&](int tile, int first_row, int steps) {
        const int expert = ((const int*)args.expert_ids.data)[tile], row_block = first_row / args.block_rows;
        const int* sorted = (const int*)args.sorted_ids.data + tile * TILE_M;
        int sources[CODE_TURNS], slots[SCALE_TURNS];
#pragma unroll
        for (int i = 0; i < CODE_TURNS; ++i) sources[i] = sorted[16 * i + threadIdx.x / 8];
#pragma unroll
        for (int i = 0; i < SCALE_TURNS; ++i) slots[i] = sorted[min(128 * i + threadIdx.x, TILE_M - 1)];
        // Null stands for padding.
        const char *codes[CODE_TURNS], *scales[SCALE_TURNS];
        const auto row_of = [&](const Tensor& t, int slot) { return slot < args.slots ? address(t, slot / args.slots_per_row) : nullptr; };
#pragma unroll
        for (int i = 0; i < CODE_TURNS; ++i) codes[i] = row_of(args.a, sources[i]);
#pragma unroll
        for (int i = 0; i < SCALE_TURNS; ++i) scales[i] = row_of(args.a_scale, slots[i]);

        const auto fetch_weights = [&](int step, unsigned turn) {
            Barrier& full = shared.ring.full[turn % STAGES];
            full.expect(sizeof(Stage::w));
            copy_box(shared.stages[turn % STAGES].w.piece(0, 0), w, full, step * TILE_K, first_row, expert);
        };
        // The first weights come while the launch before this one still writes the tokens.
        const int early_steps = turn == 0 ? min(steps, STAGES) : 0;
        for (int step = 0; threadIdx.x == 0 && step < early_steps; ++step) fetch_weights(step, step);
        if (turn == 0) await_earlier_launch();

#pragma unroll 1
        for (int step = 0; step < steps; ++step, ++turn) {
            const int block = step * TILE_K / args.block_depth, column = step * TILE_K + 16 * piece;
            Barrier& full = shared.ring.claim(turn);
            Stage& stage = shared.stages[turn % STAGES];
            if (threadIdx.x == 0) {
                if (step >= early_steps) fetch_weights(step, turn);
                copy_float(stage.w_scale, address(args.w_scale, expert, row_block, block), true);
            }
#pragma unroll
            for (int i = 0; i < CODE_TURNS; ++i) {
                copy_async(stage.a.piece(threadIdx.x / 8, piece) + 16 * i * TILE_K, codes[i] + column, codes[i] && column < args.depth);
            }
#pragma unroll
            for (int i = 0; i < SCALE_TURNS; ++i) {
                const int token = 128 * i + threadIdx.x, slot = slots[i];
                if (token >= TILE_M) break;
                copy_float(stage.a_scales[token], scales[i] + 4 * block, scales[i]);
                if (step + 1 < steps) continue;
                stage.slots[token] = slot;
                if (!args.topk_weights.data) stage.weights[token] = 1.0f;
                else copy_float(stage.weights[token], address(args.topk_weights, slot / args.top_k, slot % args.top_k), slot < args.slots);
            }
            full.arrive_with_copies();
        }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// `first_row` is the warp's. Two transposes leave each lane with eight rows of one token.
__device__ inline void store_sums(const Sums& sums, const Stage& last, const Args& args, int first_row) {
    const int lane = threadIdx.x % 32, row = first_row + lane % 2 * 8;
#pragma unroll
    for (int n = 0; n < TILE_M / 8; n += 2) {
        unsigned pairs[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
            const float2 weights = *(const float2*)&last.weights[8 * (n + at / 2) + lane % 4 * 2];
            const float low = sums[n + at / 2][at % 2 * 2] * weights.x, high = sums[n + at / 2][at % 2 * 2 + 1] * weights.y;
            pairs[at] = transposed_fragment(args.out.dtype == BF16 ? pack_bf16(low, high) : pack_f16(low, high));
        }
        const uint4 eight = transpose_in_quad(pairs);
        const int slot = last.slots[8 * (n + lane % 4 / 2) + lane / 4];
        if (slot < args.slots && row < args.rows) *(uint4*)(address(args.out, slot) + 2 * row) = eight;
    }
}

__device__ inline void consume(Shared& shared, const Args& args) {
    const int warp = warp_index() - 4;
    unsigned turn = 0;
    for_own_tiles(args, [&](int, int first_row, int steps) {
        Sums sums = {};
#pragma unroll 1
        for (int step = 0; step < steps; ++step, ++turn) {
            shared.ring.await(turn);
            publish_to_async();
            const Stage& stage = shared.stages[turn % STAGES];
            Sums part;
            start_dots(part, stage.w, warp / 4 * 64, stage.a);
            const float w_scale = stage.w_scale;
            await_product(part);
#pragma unroll
            for (int n = 0; n < TILE_M / 8; ++n) {
                const float2 of_tokens = *(const float2*)&stage.a_scales[8 * n + threadIdx.x % 4 * 2];
#pragma unroll
                for (int at = 0; at < 4; ++at) sums[n][at] += part[n][at] * (w_scale * (at % 2 ? of_tokens.y : of_tokens.x));
            }
            if (step + 1 < steps) shared.ring.release(turn);
        }
        store_sums(sums, shared.stages[(turn - 1) % STAGES], args, first_row + 16 * warp);
        shared.ring.release(turn - 1);
    });
}

extern "C" __global__ void __launch_bounds__(384, IS_LIGHT ? 3 : 1)
    hopper_experts(const __grid_constant__ Args args, const __grid_constant__ TensorMap w) {
    Shared& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) shared.ring.init(1 + 128, 8);
    sync_blocks();
    // The first product lets later launches start only once the slots are sorted, so the second need not wait for that.
    if (!args.is_second) await_earlier_launch();
    allow_next_launch();
    if (warp_index() < 4) {
        if (!IS_LIGHT) shrink_registers<72>();
        produce(shared, args, w);
    } else {
        if (!IS_LIGHT) grow_registers<216>();
        consume(shared, args);
    }
    // A block without a task has not waited yet.
    await_earlier_launch();
}
