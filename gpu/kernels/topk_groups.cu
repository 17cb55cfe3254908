// Top-k of a long row, in the registers of one block. The k groups with the largest maxima hold k
// largest scores, so it selects twice: among the maxima, then among the scores of those groups.
#include "overlap.cuh"
#include "score_groups.cuh"

constexpr int OWN_GROUPS = MAX_K / THREADS;

// Each thread has N ranks. Calls emit(i, place) on those that are chosen, with places in the order of
// the threads, and returns how many there are.
template <int N, typename Emit>
__device__ inline int choose(const unsigned (&ranks)[N], int k, Emit emit) {
    const Threshold threshold = find_threshold(k, [&](Tally tally) {
#pragma unroll
        for (int i = 0; i < N; ++i) tally.add(ranks[i]);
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
    await_earlier_launch();
    const int row = blockIdx.x;
    const Span visible = visible_columns(args.window, row);

    unsigned maxima[OWN_MAXIMA];
#pragma unroll
    for (int i = 0; i < OWN_MAXIMA; i += 4) {
        const uint4 four = ((const uint4*)address(args.maxima, row))[(threadIdx.x * OWN_MAXIMA + i) / 4];
        maxima[i] = four.x, maxima[i + 1] = four.y, maxima[i + 2] = four.z, maxima[i + 3] = four.w;
    }
    const int groups =
        choose(maxima, args.k, [&](int i, int place) { chosen_groups[place] = threadIdx.x * OWN_MAXIMA + i; });
    __syncthreads();

    float scores[OWN_GROUPS * GROUP];
    unsigned ranks[OWN_GROUPS * GROUP];
#pragma unroll
    for (int g = 0; g < OWN_GROUPS; ++g) {
        const int place = threadIdx.x * OWN_GROUPS + g;
        load_group(scores + g * GROUP, args, row, visible, place < groups ? chosen_groups[place] : -1);
    }
#pragma unroll
    for (int i = 0; i < OWN_GROUPS * GROUP; ++i) ranks[i] = rank_of(scores[i]);
    const int chosen = choose(ranks, args.k, [&](int i, int place) {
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
