// Maps positions to slots. A thread takes one entry.
#include "positions.cuh"

extern "C" __global__ void index_to_slot(const __grid_constant__ Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (at >= args.count) return;
    const int row = at / args.width, column = at % args.width;
    store_index(slot_of(args.map, row, load_index(args.indices, row, column)), args.slots, row, column);
}
