// A thread takes one weight.
#include "weights.cuh"

extern "C" __global__ void weight_dequantize(const __grid_constant__ Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x, row = at / args.w.depth;
    const int column = at % args.w.depth;
    if (row < args.w.rows) store(weight_of(args.w, 0, row, column), args.out, row, column);
}
