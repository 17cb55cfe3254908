// Prefill attention for head sizes up to 256, on a persistent grid.
//
// One group of warps produces, and GROUPS take 64 rows each. A group forms the softmax of one tile while
// the tensor cores multiply its previous weights, and two groups take turns to start products.
// The blocks of a cluster share each copy of K and V. The LOSSY build reads the copies of `lossy_keys.cu`.
constexpr int OWN_ROWS = 64 * GROUPS, BLOCK_ROWS = CLUSTER * OWN_ROWS, WARPS = 4 * GROUPS, STAGES = LOSSY ? 6 : 2;
// A third group leaves each thread fewer registers.
constexpr int PRODUCER_REGISTERS = GROUPS == 2 ? 40 : 32, CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160;

#include "hopper/kv_stream.cuh"
#include "hopper/weights.cuh"
#include "lossy.cuh"
#if REL_LOGITS
#include "hopper/rel_logits.cuh"
#else
struct RelLogits {};
#endif

struct Shared {
    Jobs<2, DK <= 128 ? 2 : 1> jobs;
    KvStream<DK, STAGES> k;
    KvStream<DV, STAGES> v;
#if REL_LOGITS
    alignas(128) RelBox rel_boxes[8];
    Barrier rel_arrivals[8];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

typedef float Scores[1][BLOCK_KEYS / 8][4];

// Each group has a named barrier, which the other opens. The lossy build is not bound by its products.
__device__ inline void await_turn(int group) {
    if (!LOSSY) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
}

__device__ inline void pass_turn(int group) {
    if (!LOSSY) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
}

// One warp's 16 rows of a job.
struct Walk {
    Shared& shared;
    const Args& args;
    const Job& job;
    const Tiles tiles;
    const int warp;
    RelLogits& rel_logits;
    Softmax<1> softmax;
    float o[DV / 8][4] = {};

    // The next tile has the turn `turn`, and the job's Q the turn `q_turn`.
    __device__ void run(unsigned turn, unsigned q_turn) {
        unsigned p[BLOCK_KEYS / 16][4];
        Scores s;
#if REL_LOGITS
        rel_logits.begin(job, warp);
        if (tiles.first_biased == 0) rel_logits.fetch(0);
#endif
        const auto& q = shared.jobs.await_queries(q_turn);
        // The lossy build's tiles are so short that reading Q again for each would cost more than reading K.
        unsigned own_q[DK / 16][4];
#pragma unroll
        for (int at = 0; LOSSY && at < DK / 16; ++at) {
            load_fragments(own_q[at], q.piece(16 * warp + threadIdx.x % 16, 2 * at + threadIdx.x % 32 / 16));
        }
        const auto start_scores = [&](const SwizzledTile<BLOCK_KEYS, 2 * DK>& k) {
            if (!LOSSY) return start_dots(s[0], q, warp / 4 * 64, k);
            const auto k_at = describe(k, 0);
            start_product<DK / 16>([&](int at) { wgmma_by_rows(s[0], own_q[at], advance(k_at, step_offset<BLOCK_KEYS>(at)), at); });
        };
        start_scores(shared.k.await(turn));
        await_product(s[0]);
        shared.k.release(turn);
        weigh_tile(s, 0);
        round_weights(p, s[0]);

        for (int tile = 1; tile < tiles.count; ++tile, ++turn) {
            const auto& k = shared.k.await(turn + 1);
            await_turn(warp / 4);
            start_scores(k);
            start_values(o, p, shared.v.await(turn));
            pass_turn(warp / 4);
            await_product<1>(s[0]);
            shared.k.release(turn + 1);
            const Shrink shrink = weigh_tile(s, tile);
            pin(s[0]);
            await_product(o);
            shared.v.release(turn);
            round_weights(p, s[0]);
            shrink.apply(o);
        }
        shared.jobs.q_ring.release(q_turn);
        start_values(o, p, shared.v.await(turn));
        await_product(o);
        shared.v.release(turn);
    }

    __device__ void store() {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int row = 16 * warp + 8 * half + threadIdx.x % 32 / 4;
            const float factor = job.finish(softmax, args, row, half);
            store_sums(job.results[row].out, 0, args.v_head_size, o, half, factor);
        }
    }

    __device__ Shrink weigh_tile(Scores& s, int tile) {
        float scale = args.scale;
#if REL_LOGITS
        if (tile >= tiles.first_biased) rel_logits.add_to(s, scale), scale = 1.0f;
        if (tile + 1 >= tiles.first_biased && tile + 1 < tiles.count) rel_logits.fetch(tile + 1);
#endif
        job.mask(s, args, 16 * warp, tiles, tile);
        if (LOSSY && job.queries > 1) sparsify(s, args, job.rows + 16 * warp, tiles.key(tile));
        const Shrink shrink = weigh(softmax, s, scale * LOG2_E);
        if (LOSSY && args.p_global > 0.0f) quantize_weights(s, args);
        return shrink;
    }
};

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1) CLUSTER_DIMS
    hopper_prefill(const __grid_constant__ Args args, const __grid_constant__ TensorMap k,
                   const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap rel) {
    Shared& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) shared.jobs.init(WARPS + 2, WARPS), shared.k.init(WARPS), shared.v.init(WARPS);
#if REL_LOGITS
    if (threadIdx.x < 8) shared.rel_arrivals[threadIdx.x].init(1);
#endif
    sync_blocks<CLUSTER>();

    const int warp = warp_index() - 4;
    if (warp < 0) {
        shrink_registers<PRODUCER_REGISTERS>();
        produce(shared, args, k, v);
    } else {
        grow_registers<CONSUMER_REGISTERS>();
        if (warp >= 4) pass_turn(1);
        unsigned turn = 0, q_turn = 0;
#if REL_LOGITS
        RelLogits rel_logits{rel, shared.rel_boxes[warp], shared.rel_arrivals[warp]};
#else
        RelLogits rel_logits;
#endif
        shared.jobs.for_each([&](const Job& job, const Tiles& tiles) {
            Walk walk{shared, args, job, tiles, warp, rel_logits};
            if (tiles.count > 0) walk.run(turn, q_turn++);
            walk.store();
            turn += tiles.count;
        });
    }
    if (CLUSTER > 1) sync_blocks<CLUSTER>();
}
