// Merges the splits of a sparse decode. A block takes one row and head.
#include "sparse_finish.cuh"

constexpr float LARGEST_F16 = 65504.0f;

// Rounded weights can lift a mean of f16 values just past their range, and 0 times infinity is NaN.
__device__ inline float load_partial(const Args& args, int row, int split, int head, int channel) {
    const float x = load(args.partial_out, row, split, head, channel);
    return args.partial_out.dtype == F16 && fabsf(x) > LARGEST_F16 ? copysignf(LARGEST_F16, x) : x;
}

extern "C" __global__ void sparse_merge(const __grid_constant__ Args args) {
    const int head = blockIdx.x % args.heads, row = blockIdx.x / args.heads;
    const auto log2_sum = [&](int split) {
        return *(const float*)address(args.partial_lse, row, split, head);
    };
    float largest = -INFINITY_F32, top = -INFINITY_F32, total = 0.0f;
    for (int split = 0; split < args.splits; ++split) {
        largest = fmaxf(largest, log2_sum(split));
        top = fmaxf(top, *(const float*)address(args.partial_out, row, split, head, args.v_dim));
    }
    const auto weight = [&](int split) {
        return log2_sum(split) == -INFINITY_F32 ? 0.0f : exp2f(log2_sum(split) - largest);
    };
    for (int split = 0; split < args.splits; ++split) total += weight(split);
    const float share = finish_row(args, row, head, largest + log2f(total), top, threadIdx.x == 0);

    for (int channel = threadIdx.x; channel < args.v_dim; channel += blockDim.x) {
        float sum = 0.0f;
        for (int split = 0; split < args.splits; ++split)
            sum += weight(split) * load_partial(args, row, split, head, channel);
        store(total > 0.0f ? sum * (share / total) : 0.0f, args.out, row, head, channel);
    }
}
