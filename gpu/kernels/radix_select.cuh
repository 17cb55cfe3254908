// Radix selection by a block. Three histograms find the k-th largest score exactly, however many
// scores are alike.
#pragma once
#include "reduce.cuh"

constexpr int THREADS = 1024, BINS = 2 * THREADS;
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
    unsigned prefix, bins;
    int shift;

    __device__ void add(unsigned rank) const {
        // Other ranks go to a bin past the last, which is cheaper than a branch.
        atomicAdd(&histogram[min((rank ^ prefix) >> shift, bins)], 1);
    }
};

// The sum of `x` over the warps before this one. It is also a barrier.
__device__ inline int sum_of_earlier_warps(int x) {
    __shared__ int of_warp[THREADS / 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    if (lane == 31) of_warp[warp] = x;
    __syncthreads();
    return __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);
}

// `add_ranks(tally)` adds each rank of this thread. The digits have 11, 11 and 10 bits.
template <typename AddRanks>
__device__ inline Threshold find_threshold(int wanted, AddRanks add_ranks) {
    __shared__ __align__(8) int histogram[BINS + 1];
    __shared__ Threshold found;
    // Each thread has two bins, and the first thread the highest.
    const unsigned lower = BINS - 2 - 2 * threadIdx.x;
    int2& own = *(int2*)&histogram[lower];
    own = {};
    __syncthreads();
    Threshold so_far = {0, wanted};
#pragma unroll 1
    for (int digit = 0; digit < 3 && so_far.ties > 0; ++digit) {
        const Tally tally = {histogram, so_far.rank, digit < 2 ? BINS : BINS / 2u, max(21 - 11 * digit, 0)};
        add_ranks(tally);
        __syncthreads();
        const int2 counts = lower < tally.bins ? own : int2{};
        own = {};
        const int through = warp_prefix_sum(counts.x + counts.y);
        const int missing = so_far.ties - sum_of_earlier_warps(through) - (through - counts.x - counts.y);
        if (missing > 0 && missing <= counts.x + counts.y) {
            const bool is_upper = missing <= counts.y;
            const unsigned least = so_far.rank | lower + is_upper << tally.shift;
            const int from_bin = is_upper ? missing : missing - counts.y;
            // If the whole bin is chosen, its lower digits do not matter.
            const bool is_whole = from_bin == (is_upper ? counts.y : counts.x) && least > NO_CANDIDATE;
            found = is_whole ? Threshold{least - 1, 0} : Threshold{least, from_bin};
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
    const int2 of_lane = counts[lane], earlier = lane < warp ? of_lane : int2{};
    return {__reduce_add_sync(~0u, earlier.x), __reduce_add_sync(~0u, earlier.y), __reduce_add_sync(~0u, of_lane.x)};
}
