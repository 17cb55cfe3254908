// Attention whose 512 output channels do not fit in the registers of one group of warps.
//
// Two groups share 64 rows, and each sums half of the channels. The leader also forms the scores and
// the softmax, and hands its weights to the follower.
#pragma once
#include "hopper/ring.cuh"
#include "hopper/weights.cuh"
#include "hopper/wgmma.cuh"

constexpr int HALF_CHANNELS = 256, WEIGHT_STEPS = BLOCK_KEYS / 16;

typedef float HalfSums[HALF_CHANNELS / 8][4];
typedef unsigned Weights[WEIGHT_STEPS][4];

// A thread of the follower needs just what its twin in the leader holds.
struct Handover {
    uint4 weights[WEIGHT_STEPS][128];
    float2 factors[128];
    Ring<1> ring;

    __device__ void init() { ring.init(128, 4); }

    // The follower takes these only once they are announced.
    __device__ void put(unsigned turn, const float (&by)[2], const Weights* p) {
        ring.claim(turn);
        factors[threadIdx.x % 128] = {by[0], by[1]};
#pragma unroll
        for (int step = 0; p && step < WEIGHT_STEPS; ++step) {
            weights[step][threadIdx.x % 128] = {(*p)[step][0], (*p)[step][1], (*p)[step][2], (*p)[step][3]};
        }
    }

    __device__ void announce() { ring.full[0].arrive(); }

    // The last turn of a walk has no weights, and its factors normalise the sums.
    __device__ void give(unsigned turn, const float (&by)[2]) { put(turn, by, nullptr), announce(); }

    __device__ void take(unsigned turn, float (&by)[2], Weights* p = nullptr) {
        ring.await(turn);
        const float2 pair = factors[threadIdx.x % 128];
        by[0] = pair.x, by[1] = pair.y;
#pragma unroll
        for (int step = 0; p && step < WEIGHT_STEPS; ++step) {
            const uint4 four = weights[step][threadIdx.x % 128];
            (*p)[step][0] = four.x, (*p)[step][1] = four.y, (*p)[step][2] = four.z, (*p)[step][3] = four.w;
        }
        ring.release(turn);
    }
};

// `values` is a stream of tiles with `await` and `release`.
template <typename Values>
__device__ inline void add_values(HalfSums& o, const Weights& p, Values& values, unsigned turn, int panel) {
    start_values(o, p, values.await(turn), panel);
    await_product(o);
    values.release(turn);
}

// The leader's part of a tile, from its masked products on.
template <typename Values>
__device__ inline void lead_tile(HalfSums& o, Softmax<1>& softmax, float (&s)[1][BLOCK_KEYS / 8][4],
                                 float scale, Handover& handover, unsigned handed, Values& values,
                                 unsigned turn) {
    Weights p;
    const Shrink shrink = weigh(softmax, s, scale * LOG2_E);
    round_weights(p, s[0]);
    handover.put(handed, shrink.factors, &p);
    handover.announce();
    shrink.apply(o);
    add_values(o, p, values, turn, 0);
}

template <typename Values>
__device__ inline void follow_tile(HalfSums& o, Handover& handover, unsigned handed, Values& values,
                                   unsigned turn) {
    Weights p;
    Shrink shrink;
    handover.take(handed, shrink.factors, &p);
    shrink.apply(o);
    add_values(o, p, values, turn, HALF_CHANNELS / 64);
}
