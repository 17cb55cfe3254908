// Top-k of a long row, in the registers of one block. The k groups with the largest maxima hold k
// largest scores, so it selects twice: among the maxima, then among the scores of those groups.
#include "radix_select.cuh"
#include "score_groups.cuh"

constexpr int OWN_GROUPS = MAX_K / THREADS;
// A thread reads so many groups at a time.
constexpr int BATCH = 4;

// Each thread has N ranks, and those from `used` on are of -inf. Calls emit(i, place) on the chosen ones,
// with places in the order of the threads, and returns how many there are.
template <int N, typename Emit>
__device__ inline int choose(const unsigned (&ranks)[N], int used, int k, Emit emit) {
    const Threshold threshold = find_threshold(k, [&](Tally tally) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            if (i % BATCH == 0 && i >= used) break;
            tally.add(ranks[i]);
        }
    });
    // A bit for each rank.
    unsigned above = 0, tied = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
        if (ranks[i] > threshold.rank) above |= 1u << i;
        if (ranks[i] == threshold.rank) tied |= 1u << i;
    }
    const int2 through = {warp_prefix_sum(__popc(above)), warp_prefix_sum(__popc(tied))};
    const Places places = place_warps({__shfl_sync(~0u, through.x, 31), __shfl_sync(~0u, through.y, 31)});
    int tied_before = places.tied + through.y - __popc(tied);
    int place = places.above + through.x - __popc(above) + min(tied_before, threshold.ties);
    for (unsigned left = above | (tied_before < threshold.ties ? tied : 0); left; left &= left - 1) {
        const int i = __ffs(left) - 1;
        if (above >> i & 1 || tied_before++ < threshold.ties) emit(i, place++);
    }
    return places.all_above + threshold.ties;
}

extern "C" __global__ void __launch_bounds__(THREADS) topk_groups(const __grid_constant__ Args args) {
    __shared__ int chosen_groups[MAX_K], chosen_columns[MAX_K];
    const int row = blockIdx.x;
    const ScoreGroups groups(args, row);
    const int used = max((groups.end + THREADS * GROUP - 1) / (THREADS * GROUP), BATCH);

    unsigned maxima[OWN_MAXIMA];
#pragma unroll
    for (int first = 0; first < OWN_MAXIMA; first += BATCH) {
        float scores[BATCH][GROUP];
        if (first < used) groups.read(scores, [&](int n) { return (first + n) * THREADS + int(threadIdx.x); });
#pragma unroll
        for (int n = 0; n < BATCH; ++n) {
            float largest = -INFINITY_F32;
#pragma unroll
            for (int i = 0; i < GROUP && first < used; ++i) largest = fmaxf(largest, scores[n][i]);
            maxima[first + n] = rank_of(largest);
        }
    }
    const int count = choose(maxima, used, args.k, [&](int i, int place) { chosen_groups[place] = i * THREADS + threadIdx.x; });
    __syncthreads();

    float scores[OWN_GROUPS][GROUP];
    groups.read(scores, [&](int n) {
        const int place = threadIdx.x * OWN_GROUPS + n;
        return place < count ? chosen_groups[place] : -1;
    });
    unsigned ranks[OWN_GROUPS * GROUP];
#pragma unroll
    for (int i = 0; i < OWN_GROUPS * GROUP; ++i) ranks[i] = rank_of(scores[i / GROUP][i % GROUP]);
    const int chosen = choose(ranks, OWN_GROUPS * GROUP, args.k, [&](int i, int place) {
        chosen_columns[place] = chosen_groups[threadIdx.x * OWN_GROUPS + i / GROUP] * GROUP + i % GROUP;
    });
    __syncthreads();

    for (int place = threadIdx.x; place < args.k; place += THREADS) {
        const int column = place < chosen ? chosen_columns[place] : -1;
        store_index(column, args.indices, row, place);
        if (args.values.data)
            *(float*)address(args.values, row, place) = column < 0 ? -INFINITY_F32 : load(args.logits, row, column);
    }
}
