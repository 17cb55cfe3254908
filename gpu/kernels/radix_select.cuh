// Radix selection by a block. Four histograms find the k-th largest score exactly, however many
// scores are alike.
#pragma once
#include "reduce.cuh"

constexpr int THREADS = 1024, BINS = 256;
constexpr unsigned NO_CANDIDATE = 0x007FFFFF;  // the rank of -inf

// Unsigned order is the order of the scores, and both zeros are one.
__device__ inline unsigned rank_of(float score) {
    const int bits = __float_as_int(__fadd_rn(score, 0.0f));
    return bits ^ (bits >> 31 | 1u << 31);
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
        // Other ranks go to a bin past the last, which is cheaper than a branch.
        const unsigned digit = min((rank ^ prefix) >> shift, BINS);
        atomicAdd(&histogram[digit], 1);
    }
};

// `add_ranks(tally)` adds each rank of this thread.
template <typename AddRanks>
__device__ inline Threshold find_threshold(int wanted, AddRanks add_ranks) {
    static_assert(THREADS == 4 * BINS, "a thread clears one bin");
    __shared__ __align__(16) int histograms[4][BINS + 4];
    __shared__ Threshold found;
    histograms[threadIdx.x / BINS][threadIdx.x % BINS] = 0;
    __syncthreads();
    Threshold so_far = {0, wanted};
#pragma unroll 1
    for (int shift = 24; shift >= 0 && so_far.ties > 0; shift -= 8) {
        add_ranks(Tally{histograms[shift / 8], so_far.rank, shift});
        __syncthreads();
        if (threadIdx.x < 32) {
            // Each lane has eight bins, and the first lane the highest.
            const int lowest = BINS - 8 - 8 * threadIdx.x;
            const int4* own = (const int4*)&histograms[shift / 8][lowest];
            const int counts[8] = {own[0].x, own[0].y, own[0].z, own[0].w, own[1].x, own[1].y, own[1].z, own[1].w};
            int total = 0;
#pragma unroll
            for (int count : counts) total += count;
            int missing = so_far.ties - (warp_prefix_sum(total) - total);
#pragma unroll
            for (int i = 7; i >= 0; missing -= counts[i--]) {
                if (missing > 0 && counts[i] >= missing) {
                    const unsigned least = so_far.rank | (lowest + i) << shift;
                    // If the whole bin is chosen, its lower digits do not matter.
                    found = counts[i] == missing && least > NO_CANDIDATE ? Threshold{least - 1, 0} : Threshold{least, missing};
                }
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
