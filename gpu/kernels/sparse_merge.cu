// Merges the splits of a sparse decode. A thread takes eight channels of one row and head.
#include "overlap.cuh"
#include "sparse_finish.cuh"

constexpr float LARGEST_F16 = 65504.0f;

// Rounded weights can lift a mean of f16 values just past their range, and 0 times infinity is NaN.
__device__ inline float from_partial(unsigned short code, int dtype) {
    if (dtype == BF16) return from_bf16(code);
    const float x = from_f16(code);
    return fabsf(x) > LARGEST_F16 ? copysignf(LARGEST_F16, x) : x;
}

extern "C" __global__ void sparse_merge(const __grid_constant__ Args args) {
    await_earlier_launch();
    const int head = blockIdx.x % args.heads, row = blockIdx.x / args.heads, channel = 8 * threadIdx.x;
    if (channel >= args.v_dim) return;
    const auto log2_sum = [&](int split) { return *(const float*)address(args.partial_lse, row, split, head); };
    float largest = -INFINITY_F32, top = -INFINITY_F32, total = 0.0f, sums[8] = {};
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split) {
        largest = fmaxf(largest, log2_sum(split));
        top = fmaxf(top, *(const float*)address(args.partial_out, row, split, head, args.v_dim));
    }
#pragma unroll 4
    for (int split = 0; split < args.splits; ++split) {
        const uint4 eight = *(const uint4*)address(args.partial_out, row, split, head, channel);
        const unsigned pairs[4] = {eight.x, eight.y, eight.z, eight.w};
        const float weight = log2_sum(split) == -INFINITY_F32 ? 0.0f : exp2f(log2_sum(split) - largest);
        total += weight;
#pragma unroll
        for (int at = 0; at < 8; ++at) sums[at] += weight * from_partial(pairs[at / 2] >> at % 2 * 16, args.out.dtype);
    }
    const float share = finish_row(args, row, head, largest + log2f(total), top, threadIdx.x == 0);
    const auto pair = [&](int at) {
        const float low = sums[at] * (share / total), high = sums[at + 1] * (share / total);
        return total > 0.0f ? args.out.dtype == BF16 ? pack_bf16(low, high) : pack_f16(low, high) : 0;
    };
    *(uint4*)address(args.out, row, head, channel) = {pair(0), pair(2), pair(4), pair(6)};
}
