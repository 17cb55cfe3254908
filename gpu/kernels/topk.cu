// Top-k by radix selection. A block takes one tile of one row. The chosen columns go out in rising
// order, so the result is the same in every run.
#include "positions.cuh"
#include "radix_select.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) topk(const __grid_constant__ Args args) {
    const int row = blockIdx.x / args.tiles, tile = blockIdx.x % args.tiles, lane = threadIdx.x % 32,
              warp = threadIdx.x / 32;
    const Span visible = visible_columns(args.window, row);
    const int start = max(visible.start, tile * args.tile_columns);
    const int count = max(min(visible.start + visible.length, (tile + 1) * args.tile_columns) - start, 0);
    const auto score = [&](int at) { return load(args.logits, row, start + at); };
    const auto add_ranks = [&](Tally tally) {
#pragma unroll 4
        for (int at = threadIdx.x; at < count; at += THREADS) tally.add(rank_of(score(at)));
    };
    const Threshold threshold = count > args.k ? find_threshold(args.k, add_ranks) : Threshold{NO_CANDIDATE, 0};

    // Each warp walks a stretch of its own twice: to count, then to write.
    const int stretch = (count + THREADS - 1) / THREADS * 32;
    const auto walk = [&](int& above, int& tied, bool writes) {
        for (int at = warp * stretch + lane; at < (warp + 1) * stretch; at += 32) {
            const float value = at < count ? score(at) : -INFINITY_F32;
            const unsigned rank = rank_of(value), below = (1u << lane) - 1;
            const unsigned are_above = __ballot_sync(~0u, rank > threshold.rank);
            const unsigned are_tied = __ballot_sync(~0u, rank == threshold.rank);
            const int tied_before = tied + __popc(are_tied & below);
            if (writes && threshold.admits(rank, tied_before)) {
                const int place =
                    tile * args.k + above + __popc(are_above & below) + min(tied_before, threshold.ties);
                store_index(args.columns.data ? load_index(args.columns, row, start + at) : start + at,
                            args.indices, row, place);
                if (args.values.data) *(float*)address(args.values, row, place) = value;
            }
            above += __popc(are_above), tied += __popc(are_tied);
        }
    };
    int2 own = {};
    walk(own.x, own.y, false);
    Places places = place_warps(own);
    walk(places.above, places.tied, true);

    const int chosen = places.all_above + threshold.ties;
    for (int place = tile * args.k + chosen + threadIdx.x; place < (tile + 1) * args.k; place += THREADS) {
        store_index(-1, args.indices, row, place);
        if (args.values.data) *(float*)address(args.values, row, place) = -INFINITY_F32;
    }
}
