// NVFP4 along the middle axis of three, by any recipe. A thread takes one block.
#include "nvfp4.cuh"
#include "tensor.cuh"

extern "C" __global__ void nvfp4_qdq(const __grid_constant__ Args args) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= args.count) return;
    const int inner = at % args.inner, number = at / args.inner % args.blocks, outer = at / args.inner / args.blocks;
    const int first = number * args.block_size, end = min(first + args.block_size, args.length);
    const float amax = args.found_amax ? *(const float*)args.found_amax : args.amax;
    const float global = amax / UNIT_AMAX, inverse = UNIT_AMAX / amax;

    float largest = 0.0f;
    for (int i = first; i < end; ++i) largest = fmaxf(largest, fabsf(load(args.x, outer, i, inner)));
    const float ratio = largest / (6.0f * global);
    float scale = round_e4m3(ratio);
    if (args.recipe == MODELOPT_EXPORT) scale = ratio == 0.0f ? 1.0f : round_e4m3(fmaxf(ratio, 0x1p-9f));
    if (args.recipe == TORCHAO) scale = round_e4m3(fmaxf(largest / 6.0f / global, 0x1p-6f));
    if (args.recipe == VLLM) scale = round_e4m3(inverse * (largest * (1.0f / 6.0f)));
    if (amax == 0.0f) scale = 0.0f;
    store(scale, args.block_scales, outer, number, inner);

    for (int i = first; i < end; ++i) {
        const float x = load(args.x, outer, i, inner);
        float y = round_e2m1(x / (scale * global)) * (scale * global);
        if (args.recipe == TORCHAO) y = round_e2m1(x * (1.0f / global / scale)) * (global * scale);
        if (args.recipe == VLLM) y = round_e2m1(x * (1.0f / (scale * (1.0f / inverse)))) * (scale / inverse);
        store(scale == 0.0f || x == 0.0f ? 0.0f : y, args.y, outer, i, inner);
    }
}
