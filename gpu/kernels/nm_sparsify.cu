// Keeps n of every m entries of each row. A thread takes one entry.
#include "tensor.cuh"

extern "C" __global__ void nm_sparsify(const __grid_constant__ Args args) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= args.count) return;
    const int row = at / args.width, own = at % args.width, first = own / args.m * args.m;
    const auto rank = [&](int i) { return args.by_magnitude ? fabsf(load(args.x, row, i)) : load(args.x, row, i); };
    int beaten = 0;
    for (int other = first; other < min(first + args.m, args.width); ++other) {
        beaten += rank(other) > rank(own) || (!args.keeps_ties && other < own && rank(other) == rank(own));
    }
    const float dropped = args.by_magnitude ? 0.0f : -INFINITY_F32;
    store(beaten < args.n ? load(args.x, row, own) : dropped, args.y, row, own);
}
