// A block finds the scale of one cell, then writes its codes.
#include "fp8_cell.cuh"
#include "reduce.cuh"

extern "C" __global__ void fp8_quantize(const Args args) {
    const int down = blockIdx.x / args.cells_across, across = blockIdx.x % args.cells_across;
    const int top = down * args.cell_rows, left = across * args.cell_columns;
    const int width = min(args.cell_columns, args.columns - left),
              count = min(args.cell_rows, args.rows - top) * width;

    float scale;
    if (args.given_scale.data) {
        scale = load(args.given_scale, down, across);
    } else {
        __shared__ float of_warp[32];
        float amax = 0.0f;
        for (int at = threadIdx.x; at < count; at += blockDim.x)
            amax = fmaxf(amax, fabsf(load(args.x, top + at / width, left + at % width)));
        amax = warp_max(amax);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = amax;
        __syncthreads();
        amax = warp_max(threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : 0.0f);
        scale = scale_of_cell(args, amax);
    }
    if (threadIdx.x == 0) store(scale, args.scale, down, across);

    for (int at = threadIdx.x; at < count; at += blockDim.x) {
        const int row = top + at / width, column = left + at % width;
        const unsigned code = encode(scaled_and_clamped(args, load(args.x, row, column), scale), args.format);
        if (args.q.dtype == E4M3)
            *address(args.q, row, column) = code;
        else
            store(decode(code, args.format), args.q, row, column);
    }
}
