// Attention over listed cache rows. A block takes 64 heads of one query row, and one split of its
// lists. One group of warps gathers the rows, and dequantizes them if they are PACKED.
constexpr int BLOCK_HEADS = 64;

#include "overlap.cuh"
#if PACKED
#include "hopper/packed_rows.cuh"
#else
#include "hopper/listed_rows.cuh"
#endif
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

template <bool LEADS>
__device__ inline void consume(Shared& shared, const Args& args, const Share& share) {
    const int head = share.first_head + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const int tiles = uniform(share.tiles);
    HalfSums o = {};
    float factors[2];
    if constexpr (LEADS) {
        Softmax<1> softmax;
        float top[2] = {-INFINITY_F32, -INFINITY_F32};
        lead(o, softmax, shared, tiles, args.scale, [&](float (&s)[1][BLOCK_KEYS / 8][4], unsigned long long live) {
            const unsigned long long dead = ~live;
            if (dead) {
#pragma unroll
                for (int c = 0; c < BLOCK_KEYS / 2; ++c) {
                    if (dead >> threadIdx.x % 4 * 2 >> (c / 4 * 8 + c % 2) & 1) s[0][c / 4][c % 4] = -INFINITY_F32;
                }
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) top[half] = fmaxf(top[half], lane_max(s[0], half));
        });
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            factors[half] = share.finish(args, head + 8 * half, softmax, half, top[half] * args.scale, true);
        }
        handover_of(shared).give(tiles, factors);
    } else {
        follow(o, factors, shared, tiles);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        store_sums(share.out(args, head + 8 * half), LEADS ? 0 : HALF_CHANNELS, args.v_dim, o, half, factors[half]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_sparse(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    if (threadIdx.x == 0) shared.init();
    const Share share(args, shared.ends);
    sync_blocks();
    allow_next_launch();

    const int group = warp_index() / 4;
    if (group == 0) {
        shrink_registers<GATHERER_REGISTERS>();
        gather(shared, args, share);
    } else if (group == 1) {
        grow_registers<LEADER_REGISTERS>();
        consume<true>(shared, args, share);
    } else {
        grow_registers<FOLLOWER_REGISTERS>();
        consume<false>(shared, args, share);
    }
}
