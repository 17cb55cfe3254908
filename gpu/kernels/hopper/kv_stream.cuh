// One warp streams the tiles of K, or of V, into every block of its cluster.
#pragma once
#include "hopper/prefill_jobs.cuh"

template <int WIDTH, int STAGES>
struct KvStream {
    typedef SwizzledTile<BLOCK_KEYS, 2 * WIDTH> Stage;

    Stage stages[STAGES];
    Ring<STAGES, CLUSTER, Readers::TENSOR_CORES> ring;
    // Where a tile arrives that must be cleaned before it is announced.
    Barrier landed[STAGES];

    __device__ void init(int consumer_warps) {
        ring.init(1, consumer_warps);
        for (Barrier& barrier : landed) barrier.init(1);
    }

    __device__ const Stage& await(unsigned turn) {
        ring.await(turn);
        return stages[turn % STAGES];
    }

    __device__ void release(unsigned turn) { ring.release(turn); }

    // A mask hides a stale key of K, but a weight of zero does not hide a NaN in V: so V CLEANS.
    template <bool CLEANS, typename AllJobs>
    __device__ void feed(const Args& args, const TensorMap& map, AllJobs& jobs) {
        unsigned turn = 0, landed_parities = 0;
        jobs.for_each([&](const Job& job, const Tiles& tiles) {
            for (int tile = 0; tile < tiles.count; ++tile, ++turn) {
                const int first = tiles.key(tile), stage = turn % STAGES;
                const int2 box = locate_box(args, job, first);
                const bool is_stale = CLEANS && !LOSSY && (first < job.stored.start || first + BLOCK_KEYS > job.stored.end);
                Barrier& full = ring.claim(turn);
                copy(stages[stage], args, map, box, job.kv_head, is_stale ? landed[stage] : full);
                if (!is_stale) continue;
                landed[stage].wait(landed_parities >> stage & 1);
                landed_parities ^= 1 << stage;
                clean(stages[stage], job.stored.start - first, job.stored.end - first);
                full.arrive_as_warp();
            }
        });
    }

private:
    // A tile has up to eight boxes of keys, and a lane sees to one of them.
    __device__ static int box_row(const Args& args) { return threadIdx.x % 8 * args.box_keys; }

    // Its token and page. Page -1 gives zeros.
    __device__ static int2 locate_box(const Args& args, const Job& job, int first) {
        const int key = first + box_row(args);
        // The copies of `lossy_keys.cu` have a page for each sequence, and nothing stale.
        if (LOSSY) return {key, job.sequence};
        if (!args.page_size) return {job.keys.start + key, 0};
        if (key >= job.stored.end || key + args.box_keys <= job.stored.start) return {0, -1};
        return {key % args.page_size, int(load_index(args.block_table, job.sequence, key / args.page_size))};
    }

    // The blocks of the cluster divide the panels.
    __device__ static void copy(Stage& stage, const Args& args, const TensorMap& map, int2 box, int head,
                                Barrier& arrival) {
        if (threadIdx.x % 32 == 0) arrival.expect(sizeof stage);
        __syncwarp();
        const int row = box_row(args), first_panel = threadIdx.x % 32 / 8 * CLUSTER + blockIdx.x % CLUSTER;
        for (int panel = first_panel; row < BLOCK_KEYS && panel < Stage::PANELS; panel += 4 * CLUSTER) {
            copy_box<CLUSTER>(stage.piece(row, 8 * panel), map, arrival, 64 * panel, box.x, head, box.y);
        }
    }

    __device__ static void clean(Stage& stage, int first_row, int end_row) {
#pragma unroll 1
        for (int row = threadIdx.x % 32 / 8; row < BLOCK_KEYS; row += 4) {
            if (row >= first_row && row < end_row) continue;
            for (int piece = threadIdx.x % 8; piece < WIDTH / 8; piece += 8) stage.store(row, piece, {});
        }
        publish_to_async();
    }
};

// The first group of warps: one each for K and V, and two for the jobs.
template <typename Shared>
__device__ inline void produce(Shared& shared, const Args& args, const TensorMap& k, const TensorMap& v) {
    const int warp = warp_index();
    if (warp == 0) shared.k.template feed<false>(args, k, shared.jobs);
    else if (warp == 1) shared.v.template feed<true>(args, v, shared.jobs);
    else shared.jobs.prepare_all(args);
}
