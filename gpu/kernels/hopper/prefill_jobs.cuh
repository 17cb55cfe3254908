// A job is one block's rows of a prefill. Two warps prepare the next while the others work, so that
// nobody else does index arithmetic or waits for Q.
#pragma once
#include "hopper/roles.cuh"
#include "hopper/tma.cuh"
#include "hopper/wgmma.cuh"
#include "work.cuh"

// Where a row goes. `out` is null for padding.
struct Result {
    char* out;
    float* lse;
    float log2_sink;
};

// A job's walk over the keys. Tiles from `first_whole` to before `end_whole` need no mask, and those
// from `first_biased` on have relative logits.
struct Tiles {
    int count;  // -1 ends the jobs
    int first_key, first_whole, end_whole, first_biased;

    __device__ int key(int tile) const { return first_key + tile * BLOCK_KEYS; }

    __device__ Tiles made_uniform() const {
        return {uniform(count), uniform(first_key), uniform(first_whole), uniform(end_whole), uniform(first_biased)};
    }
};

struct Job {
    Row rows[OWN_ROWS];
    Result results[OWN_ROWS];
    // Of each warp's first row.
    int2 head_and_token[OWN_ROWS / 16];
    Tiles tiles;
    int sequence, kv_head, queries;
    Span keys;
    // What any query of the sequence sees. Other keys may be NaN.
    KeyRange stored;

    template <int N>
    __device__ void mask(float (&s)[1][N][4], const Args& args, int first_row, const Tiles& tiles, int tile) const {
        if (__builtin_expect(tile >= tiles.first_whole && tile < tiles.end_whole, 1)) return;
        apply_mask(s, args, rows + first_row, tiles.key(tile), keys.length);
    }

    // The distance, head and token at which a warp's relative logits for the first tile start.
    __device__ int3 rel_corner(int warp) const {
        const int nearest = rows[16 * warp].position - (tiles.key(1) - 1);
        return {nearest & -8, head_and_token[warp].x, head_and_token[warp].y};
    }

    // Stores the row's LSE, and returns the factor of its sums.
    __device__ float finish(Softmax<1>& softmax, const Args& args, int row, int half) const {
        const Result result = results[row];
        const auto total = softmax.finish(0, half, result.log2_sink);
        if (result.out && threadIdx.x % 4 == 0) *result.lse = total.log2_sum * args.lse_from_log2;
        return total.normaliser * args.v_scale;
    }
};

// Q has buffers of its own, since there may be room for only one.
template <int COUNT, int Q_COUNT>
struct Jobs {
    static constexpr int THREADS = 64;
    typedef SwizzledTile<OWN_ROWS, 2 * DK> Queries;

    Queries queries[Q_COUNT];
    Job jobs[COUNT];
    Ring<COUNT> ring;
    // It has a turn for each job with tiles.
    Ring<Q_COUNT, 1, LOSSY ? Readers::THREADS : Readers::TENSOR_CORES> q_ring;

    __device__ void init(int consumer_warps, int q_warps) { ring.init(THREADS, consumer_warps), q_ring.init(THREADS, q_warps); }

    __device__ const Queries& await_queries(unsigned turn) {
        q_ring.await(turn);
        publish_to_async();
        return queries[turn % Q_COUNT];
    }

    template <typename Visit>
    __device__ void for_each(Visit visit) {
        for (unsigned turn = 0;; ++turn) {
            ring.await(turn);
            const Job& job = jobs[turn % COUNT];
            const Tiles tiles = job.tiles.made_uniform();
            if (tiles.count < 0) return;
            visit(job, tiles);
            ring.release(turn);
        }
    }

    __device__ void prepare_all(const Args& args) {
        unsigned turn = 0, q_turn = 0;
        for_own_tasks<CLUSTER>(args.tasks, [&](int task) {
            const Work work(args, task);
            if (work.is_idle(args)) return;
            Barrier& full = ring.claim(turn);
            prepare(jobs[turn++ % COUNT], args, work);
            full.arrive();
            if (work.keys_of(args, 0).start >= work.keys_of(args, BLOCK_ROWS - 1).end) return;
            Barrier& arrival = q_ring.claim(q_turn);
            copy_queries(queries[q_turn++ % Q_COUNT], args, work);
            arrival.arrive_with_copies();
        });
        Barrier& full = ring.claim(turn);
        if (threadIdx.x % THREADS == 0) jobs[turn % COUNT].tiles.count = -1;
        full.arrive();
    }

private:
    __device__ static void prepare(Job& job, const Args& args, const Work& work) {
        const KeyRange of_first = work.keys_of(args, 0), of_last = work.keys_of(args, BLOCK_ROWS - 1);
        const int first_key = LOSSY || args.page_size ? of_first.start / args.box_keys * args.box_keys : of_first.start;
        if (threadIdx.x % THREADS == 0) {
            const auto tiles_before = [&](int key) { return max(key - first_key, 0) / BLOCK_KEYS; };
            job.tiles = {of_first.start < of_last.end ? tiles_before(of_last.end - 1) + 1 : 0, first_key,
                         tiles_before(of_last.start + BLOCK_KEYS - 1), tiles_before(of_first.end),
                         tiles_before(work.position(args, 0) - args.extent + 1)};
            job.sequence = work.sequence, job.kv_head = work.kv_head, job.keys = work.keys;
            job.queries = work.queries.length, job.stored = work.keys_of_sequence(args);
        }
#pragma unroll 1
        for (int own = threadIdx.x % THREADS; own < OWN_ROWS; own += THREADS) {
            const int row = blockIdx.x % CLUSTER * OWN_ROWS + own;
            const int token = work.queries.start + work.query(args, row), head = work.head(args, row);
            job.rows[own] = work.describe(args, row);
            if (own % 16 == 0) job.head_and_token[own / 16] = {head, token};
            const bool exists = work.first_row + row < work.rows(args);
            job.results[own] = {exists ? address(args.out, 0, token, head) : nullptr,
                                (float*)address(args.lse, 0, token, head), work.log2_sink(args, row)};
        }
    }

    // Each lane knows where one of 32 rows lies, and eight lanes copy a row.
    __device__ static void copy_queries(Queries& into, const Args& args, const Work& work) {
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int first = threadIdx.x % THREADS - lane; first < OWN_ROWS; first += THREADS) {
            const int own_row = blockIdx.x % CLUSTER * OWN_ROWS + first + lane;
            const char* own = address(args.q, work.queries.start + work.query(args, own_row), work.head(args, own_row));
#pragma unroll 1
            for (int row = lane / 8; row < 32; row += 4) {
                const char* from = (const char*)__shfl_sync(~0u, (unsigned long long)own, row);
#pragma unroll
                for (int panel = 0; panel < DK / 64; ++panel) {
                    const int piece = 8 * panel + lane % 8;
                    copy_async(into.piece(first + row, piece), from + 16 * piece, 8 * piece < args.head_size);
                }
            }
        }
    }
};
