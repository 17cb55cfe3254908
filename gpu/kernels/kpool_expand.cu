// Expands chosen pools to their tokens, and appends the tail. A thread takes one entry.
#include "positions.cuh"

extern "C" __global__ void kpool_expand(const __grid_constant__ Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at >= args.count) return;
    const int row = at / args.width, column = at % args.width;
    const int length = load_index(args.seq_lens, row), finished = length / args.pool;
    const int tail = args.has_tail ? length % args.pool : 0;
    const int tail_column = (args.is_compact ? min(finished, args.pools) : args.pools) * args.pool;

    long long position = -1;
    if (column < tail_column) {
        const long long id = load_index(args.pool_ids, row, column / args.pool);
        if (id >= 0 && id < finished) position = id * args.pool + column % args.pool;
    } else if (column - tail_column < tail) {
        position = finished * args.pool + column - tail_column;
    }
    store_index(slot_of(args.map, row, position), args.indices, row, column);
    if (column == 0) store_index(min(finished, args.pools) * args.pool + tail, args.counts, row);
}
