// Prefill attention for 512 channels of V, on a persistent grid. A block has room for only 64 rows,
// so L2 could not feed it alone: the blocks of a cluster share each copy of K and V.
constexpr int OWN_ROWS = 64, BLOCK_ROWS = CLUSTER * OWN_ROWS;

#include "hopper/kv_stream.cuh"
#include "hopper/wide_heads.cuh"

struct Shared {
    Jobs<1, 1> jobs;
    KvStream<DK, 1> k;
    KvStream<DV, 1> v;
    Handover handover;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

template <bool LEADS>
__device__ inline void consume(Shared& shared, const Args& args) {
    const int first_row = warp_index() % 4 * 16, row = first_row + threadIdx.x % 32 / 4;
    unsigned turn = 0, handed = 0, q_turn = 0;
    shared.jobs.for_each([&](const Job& job, const Tiles& tiles) {
        HalfSums o = {};
        float factors[2];
        if constexpr (LEADS) {
            Softmax<1> softmax;
            if (tiles.count > 0) shared.jobs.await_queries(q_turn);
            for (int tile = 0; tile < tiles.count; ++tile, ++turn) {
                float s[1][BLOCK_KEYS / 8][4];
                start_dots(s[0], shared.jobs.queries[0], 0, shared.k.await(turn));
                await_product(s[0]);
                shared.k.release(turn);
                job.mask(s, args, first_row, tiles, tile);
                lead_tile(o, softmax, s, args.scale, shared.handover, handed++, shared.v, turn);
            }
            if (tiles.count > 0) shared.jobs.q_ring.release(q_turn++);
#pragma unroll
            for (int half = 0; half < 2; ++half) factors[half] = job.finish(softmax, args, row + 8 * half, half);
            shared.handover.give(handed++, factors);
        } else {
            for (int tile = 0; tile < tiles.count; ++tile) follow_tile(o, shared.handover, handed++, shared.v, turn++);
            shared.handover.take(handed++, factors);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            store_sums(job.results[row + 8 * half].out, LEADS ? 0 : HALF_CHANNELS, args.v_head_size, o, half,
                       factors[half]);
        }
    });
}

extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(CLUSTER, 1, 1)
    hopper_wide_prefill(const __grid_constant__ Args args, const __grid_constant__ TensorMap k,
                        const __grid_constant__ TensorMap v) {
    Shared& shared = shared_storage<Shared>();
    if (threadIdx.x == 0) shared.jobs.init(10, 4), shared.k.init(4), shared.v.init(8), shared.handover.init();
    sync_blocks<CLUSTER>();

    const int group = warp_index() / 4;
    if (group == 0) {
        shrink_registers<56>();
        produce(shared, args, k, v);
    } else if (group == 1) {
        grow_registers<232>();
        consume<true>(shared, args);
    } else {
        grow_registers<216>();
        consume<false>(shared, args);
    }
    sync_blocks<CLUSTER>();
}
