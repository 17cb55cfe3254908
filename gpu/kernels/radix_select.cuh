// Radix selection by a block. Four histograms find the k-th largest score exactly, however many
// scores are alike.
#pragma once
#include "reduce.cuh"

constexpr int THREADS = 1024, BINS = 256;
constexpr unsigned NO_CANDIDATE = 0x007FFFFF;  // the rank of -inf

// Unsigned order is the order of the scores, and both zeros are one.
__device__ inline unsigned rank_of(float score) {
    const unsigned bits = __float_as_uint(score == 0.0f ? 0.0f : score);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

struct Threshold {
    unsigned rank;
    int ties;  // how many scores of that rank are chosen

    __device__ bool admits(unsigned other, int tied_before) const {
        return other > rank || (other == rank && tied_before < ties);
    }
};

// Counts one digit of the ranks whose higher digits are those of `prefix`.
struct Tally {
    int* histogram;
    unsigned prefix;
    int shift;

    __device__ void add(unsigned rank) const {
        if ((rank ^ prefix) >> shift < BINS) atomicAdd(&histogram[rank >> shift & (BINS - 1)], 1);
    }
};

// `add_ranks(tally)` adds each rank of this thread.
template <typename AddRanks>
__device__ inline Threshold find_threshold(int wanted, AddRanks add_ranks) {
    __shared__ int histogram[BINS];
    __shared__ Threshold found;
    Threshold so_far = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < BINS) histogram[threadIdx.x] = 0;
        __syncthreads();
        add_ranks(Tally{histogram, so_far.rank, shift});
        __syncthreads();
        if (threadIdx.x < 32) {
            // Each lane has eight bins, and the first lane the highest.
            const int highest = BINS - 1 - 8 * threadIdx.x;
            int own = 0;
            for (int i = 0; i < 8; ++i) own += histogram[highest - i];
            int missing = so_far.ties - (warp_prefix_sum(own) - own);
            for (int bin = highest; bin > highest - 8 && missing > 0; missing -= histogram[bin--]) {
                if (histogram[bin] >= missing) found = {so_far.rank | bin << shift, missing};
            }
        }
        __syncthreads();
        so_far = found;
    }
    return {so_far.rank, so_far.rank == NO_CANDIDATE ? 0 : so_far.ties};
}

// How many scores above the threshold, and on it, the warps before this one have.
struct Places {
    int above, tied, all_above;
};

// Takes this warp's two counts.
__device__ inline Places place_warps(int2 own) {
    __shared__ int2 counts[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (lane == 0) counts[warp] = own;
    __syncthreads();
    const int above = warp_prefix_sum(counts[lane].x), tied = warp_prefix_sum(counts[lane].y);
    return {__shfl_sync(~0u, above, warp) - own.x, __shfl_sync(~0u, tied, warp) - own.y,
            __shfl_sync(~0u, above, 31)};
}
