// Top-k by radix selection. A block takes one tile of one row.
//
// Four histograms find the k-th largest score exactly, however many scores are alike. The chosen
// columns then go out in rising order, so the result is the same in every run.
#include "positions.cuh"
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
};

template <typename Score>
__device__ inline Threshold find_threshold(int count, int wanted, Score score) {
    __shared__ int histogram[BINS];
    __shared__ Threshold found;
    Threshold so_far = {0, wanted};
    for (int shift = 24; shift >= 0; shift -= 8) {
        if (threadIdx.x < BINS) histogram[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 4
        for (int at = threadIdx.x; at < count; at += THREADS) {
            const unsigned rank = rank_of(score(at));
            if ((rank ^ so_far.rank) >> shift < BINS) atomicAdd(&histogram[rank >> shift & (BINS - 1)], 1);
        }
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

extern "C" __global__ void __launch_bounds__(THREADS) topk(const __grid_constant__ Args args) {
    const int row = blockIdx.x / args.tiles, tile = blockIdx.x % args.tiles, lane = threadIdx.x % 32,
              warp = threadIdx.x / 32;
    const Span visible = visible_columns(args.window, row);
    const int start = max(visible.start, tile * args.tile_columns);
    const int count = max(min(visible.start + visible.length, (tile + 1) * args.tile_columns) - start, 0);
    const auto score = [&](int at) { return load(args.logits, row, start + at); };
    const Threshold threshold =
        count > args.k ? find_threshold(count, args.k, score) : Threshold{NO_CANDIDATE, 0};

    // Each warp walks a stretch of its own twice: to count, then to write.
    const int stretch = (count + THREADS - 1) / THREADS * 32;
    const auto walk = [&](int& above, int& tied, bool writes) {
        for (int at = warp * stretch + lane; at < (warp + 1) * stretch; at += 32) {
            const float value = at < count ? score(at) : -INFINITY_F32;
            const unsigned rank = rank_of(value), below = (1u << lane) - 1;
            const unsigned are_above = __ballot_sync(~0u, rank > threshold.rank);
            const unsigned are_tied = __ballot_sync(~0u, rank == threshold.rank);
            const int tied_before = tied + __popc(are_tied & below);
            if (writes &&
                (rank > threshold.rank || (rank == threshold.rank && tied_before < threshold.ties))) {
                const int place =
                    tile * args.k + above + __popc(are_above & below) + min(tied_before, threshold.ties);
                store_index(args.columns.data ? load_index(args.columns, row, start + at) : start + at,
                            args.indices, row, place);
                if (args.values.data) *(float*)address(args.values, row, place) = value;
            }
            above += __popc(are_above), tied += __popc(are_tied);
        }
    };
    __shared__ int2 counts[THREADS / 32];
    int above = 0, tied = 0;
    walk(above, tied, false);
    if (lane == 0) counts[warp] = {above, tied};
    __syncthreads();
    const int all_above = warp_prefix_sum(counts[lane].x), all_tied = warp_prefix_sum(counts[lane].y);
    above = __shfl_sync(~0u, all_above, warp) - above, tied = __shfl_sync(~0u, all_tied, warp) - tied;
    walk(above, tied, true);

    const int chosen = __shfl_sync(~0u, all_above, 31) + threshold.ties;
    for (int place = tile * args.k + chosen + threadIdx.x; place < (tile + 1) * args.k; place += THREADS) {
        store_index(-1, args.indices, row, place);
        if (args.values.data) *(float*)address(args.values, row, place) = -INFINITY_F32;
    }
}
