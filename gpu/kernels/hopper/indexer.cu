// The indexer's logits for contiguous FP8 keys, on a persistent grid. A task is two query rows and
// up to TASK_COLUMNS keys. As in `indexer.cu`, the keys are the rows of each product.
//
// Of the first four warps, one streams the keys, one prepares the queries, and two write the -inf.
// Each further group of warps takes 64 keys of every tile.
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "positions.cuh"

constexpr int HEADS = 64, GROUPS = TILE_KEYS / 64, STAGES = 4;

// The columns of a task that each of its rows may use.
struct Task {
    int row, first, last, starts[2], ends[2], start, tiles;

    __device__ Task(const Args& args, int number) {
        const int pairs = (args.rows + 1) / 2;
        row = 2 * (pairs - 1 - number % pairs), first = number / pairs * TASK_COLUMNS;
        last = min(first + TASK_COLUMNS, args.window.columns), start = last;
        int end = first;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const Span visible = row + r < args.rows ? visible_columns(args.window, row + r) : Span{};
            starts[r] = min(max(visible.start, first), last);
            ends[r] = max(min(visible.start + visible.length, last), starts[r]);
            if (starts[r] < ends[r]) start = min(start, starts[r]), end = max(end, ends[r]);
        }
        tiles = (max(end - start, 0) + TILE_KEYS - 1) / TILE_KEYS;
    }
};

struct Queries {
    SwizzledTile<2 * HEADS> q;
    float2 weights[2][HEADS / 2];
    Task task;
};

struct Shared {
    SwizzledTile<TILE_KEYS> keys[STAGES];
    Queries queries[2];
    Ring<STAGES, 1, Readers::TENSOR_CORES> key_ring;
    Ring<2> query_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

__device__ inline void feed_keys(Shared& shared, const Args& args, const TensorMap& k) {
    if (threadIdx.x % 32 != 0) return;
    unsigned turn = 0;
    for_own_tasks(args.tasks, [&](int number) {
        const Task task(args, number);
        for (int tile = 0; tile < task.tiles; ++tile, ++turn) {
            Barrier& full = shared.key_ring.claim(turn);
            full.expect(sizeof shared.keys[0]);
            copy_box(shared.keys[turn % STAGES].piece(0, 0), k, full, 0, task.start + tile * TILE_KEYS);
        }
    });
}

__device__ inline void feed_queries(Shared& shared, const Args& args, const TensorMap& q) {
    unsigned turn = 0;
    for_own_tasks(args.tasks, [&](int number) {
        const Task task(args, number);
        Barrier& full = shared.query_ring.claim(turn);
        Queries& queries = shared.queries[turn++ % 2];
        for (int at = threadIdx.x % 32; at < 2 * HEADS; at += 32) {
            const int row = task.row + at / HEADS, head = at % HEADS;
            ((float*)queries.weights)[at] = row < args.rows && head < args.heads ? load(args.weights, row, head) : 0.0f;
        }
        if (threadIdx.x % 32 != 0) return full.arrive();
        queries.task = task;
        full.expect(sizeof queries.q);
        copy_box(queries.q.piece(0, 0), q, full, 0, 0, task.row);
    });
}

__device__ inline void hide_columns(const Args& args, int r) {
    for_own_tasks(args.tasks, [&](int number) {
        const Task task(args, number);
        if (task.row + r >= args.rows) return;
        const auto hide = [&](int start, int end) {
            for (int column = start + threadIdx.x % 32; column < end; column += 32)
                *(float*)address(args.logits, task.row + r, column) = -INFINITY_F32;
        };
        hide(task.first, r ? task.starts[1] : task.starts[0]);
        hide(r ? task.ends[1] : task.ends[0], task.last);
    });
}

// Each lane of a quad has a part of four sums, and ends with the whole of sum lane % 4.
__device__ inline float sum_in_quad(const float (&parts)[4]) {
    const auto exchange = [](float low, float high, int bit) {
        const bool upper = threadIdx.x & bit;
        return (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, bit);
    };
    return exchange(exchange(parts[0], parts[1], 1), exchange(parts[2], parts[3], 1), 2);
}

__device__ inline void consume(Shared& shared, const Args& args) {
    const int warp = warp_index() - 4, lane = threadIdx.x % 32;
    const int r = lane % 4 / 2, key = 16 * warp + lane % 2 * 8 + lane / 4;
    const auto keys_at = describe(shared.keys[0], warp / 4 * 64);
    unsigned turn = 0, query_turn = 0;
    for_own_tasks(args.tasks, [&](int) {
        shared.query_ring.await(query_turn);
        const Queries& queries = shared.queries[query_turn % 2];
        float2 weights[2 * HEADS / 8];
#pragma unroll
        for (int n = 0; n < 2 * HEADS / 8; ++n) weights[n] = queries.weights[n / 8][n % 8 * 4 + lane % 4];
        // Every other head takes x + |x| for twice its ReLU, since sums and maxima have separate units.
#pragma unroll
        for (float2& two : weights) two.y *= 0.5f;
        const int tiles = uniform(queries.task.tiles), start = queries.task.starts[r];
        // Columns are counted from the row's first, so that one comparison tells whether the row has one.
        const unsigned columns = queries.task.ends[r] - start;
        int column = queries.task.start + key - start - TILE_KEYS;
        float* logit = (float*)address(args.logits, queries.task.row + r) + start + column;
        const float* k_scale = (const float*)args.k_scale.data + start + column;
        float sums[4] = {}, scale = 1.0f;
        // A tile's logits are finished while the next one is multiplied.
        const auto finish = [&] {
            const float value = sum_in_quad(sums) * (scale * args.scale);
            if (column < columns) *logit = value;
            column += TILE_KEYS, logit += TILE_KEYS, k_scale += TILE_KEYS;
            if (column < columns && args.k_scale.data) scale = __ldg(k_scale);
        };
        const auto q_at = describe(queries.q, 0);
        if (tiles > 0) shared.key_ring.await(turn);
#pragma unroll 4
        for (int tile = 0; tile < tiles; ++tile, ++turn) {
            float dots[2 * HEADS / 8][4];
            start_described_dots<TILE_KEYS, 2 * HEADS, 128>(dots, advance(keys_at, turn % STAGES * sizeof shared.keys[0]), q_at);
            // This wait also keeps the compiler from putting the shuffles of `finish` between the steps of the product.
            if (tile + 1 < tiles) shared.key_ring.await(turn + 1);
            finish();
            await_product(dots);
            shared.key_ring.release(turn);
#pragma unroll
            for (int at = 0; at < HEADS; ++at) {
                float& sum = sums[at / 32 * 2 + at % 4 / 2];
                const float dot = dots[at / 4][at % 4], earlier = at % 32 == 0 || at % 32 == 2 ? 0.0f : sum;
                sum = at % 2 ? fmaf(weights[at / 4].y, dot + fabsf(dot), earlier) : fmaf(weights[at / 4].x, fmaxf(dot, 0.0f), earlier);
            }
        }
        finish();
        shared.query_ring.release(query_turn++);
    });
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    hopper_indexer(const __grid_constant__ Args args, const __grid_constant__ TensorMap q,
                   const __grid_constant__ TensorMap k) {
    Shared& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) shared.key_ring.init(1, 4 * GROUPS), shared.query_ring.init(32, 4 * GROUPS);
    sync_blocks();

    const int warp = warp_index();
    if (warp < 4) {
        shrink_registers<56>();
        if (warp == 0) feed_keys(shared, args, k);
        else if (warp == 1) feed_queries(shared, args, q);
        else hide_columns(args, warp - 2);
    } else {
        grow_registers<152>();
        consume(shared, args);
    }
}
