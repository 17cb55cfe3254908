// The arithmetic of `fp8_quantize`.
#pragma once
#include "tensor.cuh"

__device__ inline float scale_of_cell(const Args& args, float amax) {
    const float scale = fmaxf(fmaxf(fminf(amax, args.amax_limit), args.eps) / args.largest, args.min_scale);
    if (!args.is_pow2) return scale;
    // The detour makes a subnormal scale normal.
    return scale < 1.0f ? power_of_two_from(scale * 0x1p64f) * 0x1p-64f : power_of_two_from(scale);
}

// What is rounded to a code.
__device__ inline float scaled_and_clamped(const Args& args, float x, float scale) {
    const float scaled = scale == 0.0f ? 0.0f : args.divides ? x / scale : x * (1.0f / scale);
    return fminf(fmaxf(scaled, -args.largest), args.largest);
}
