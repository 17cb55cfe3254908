// The rank of the largest score in each group of columns. A thread takes one group.
#include "overlap.cuh"
#include "score_groups.cuh"

extern "C" __global__ void topk_maxima(const __grid_constant__ Args args) {
    allow_next_launch();
    const int blocks_in_row = args.groups / blockDim.x;
    const int row = blockIdx.x / blocks_in_row, group = blockIdx.x % blocks_in_row * blockDim.x + threadIdx.x;
    float scores[GROUP], largest = -INFINITY_F32;
    load_group(scores, args, row, visible_columns(args.window, row), group);
#pragma unroll
    for (int i = 0; i < GROUP; ++i) largest = fmaxf(largest, scores[i]);
    ((unsigned*)address(args.maxima, row))[group] = rank_of(largest);
}
