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
    unsigned turn = 0, query_turn = 0;
    for_own_tasks(args.tasks, [&](int) {
        shared.query_ring.await(query_turn);
        const Queries& queries = shared.queries[query_turn % 2];
        float2 weights[2 * HEADS / 8];
#pragma unroll
        for (int n = 0; n < 2 * HEADS / 8; ++n) weights[n] = queries.weights[n / 8][n % 8 * 4 + lane % 4];
        const int tiles = uniform(queries.task.tiles), start = queries.task.starts[r], end = queries.task.ends[r];
        float* logits = (float*)address(args.logits, queries.task.row + r);
        const auto scale_of = [&](int column) {
            return column >= start && column < end && args.k_scale.data ? __ldg((const float*)args.k_scale.data + column) : 1.0f;
        };
        float next_scale = scale_of(queries.task.start + key);

        for (int tile = 0, column = queries.task.start + key; tile < tiles; ++tile, ++turn, column += TILE_KEYS) {
            const bool is_visible = column >= start && column < end;
            const float scale = next_scale;
            next_scale = scale_of(column + TILE_KEYS);
            float dots[2 * HEADS / 8][4], sums[4] = {};
            shared.key_ring.await(turn);
            start_dots(dots, shared.keys[turn % STAGES], warp / 4 * 64, queries.q);
            await_product(dots);
            shared.key_ring.release(turn);
#pragma unroll
            for (int at = 0; at < 8 * HEADS / 8; ++at) {
                const int n = at / 8 + at / 4 % 2 * 8, c = at % 4;
                sums[n / 8 * 2 + c / 2] += (c % 2 ? weights[n].y : weights[n].x) * fmaxf(dots[n][c], 0.0f);
            }
            const float logit = sum_in_quad(sums) * (scale * args.scale);
            if (is_visible) logits[column] = logit;
        }
        shared.query_ring.release(query_turn++);
    });
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    hopper_indexer(const __grid_constant__ Args args, const __grid_constant__ TensorMap q,
                   const __grid_constant__ TensorMap k) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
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
