// Stores one tensor of new tokens with scales of their own. A block takes one token, and a warp one head.
#include "descales.cuh"
#include "nvfp4.cuh"
#include "reduce.cuh"

extern "C" __global__ void cache_quantize(const __grid_constant__ Args args) {
    const long long slot = load_index(args.slot_mapping, blockIdx.x);
    if (slot < 0) return;
    const int page = slot / args.page_size, offset = slot % args.page_size, lane = threadIdx.x % 32;
    for (int head = threadIdx.x / 32; head < args.heads; head += blockDim.x / 32) {
        const auto x = [&](int dim) { return load(args.tokens, blockIdx.x, head, dim); };
        const ScaleRow scales(args.descale, page, offset, head);
        if (args.cache.dtype == E4M3) {
            float largest = 0.0f;
            for (int dim = lane; dim < args.head_size; dim += 32) largest = fmaxf(largest, fabsf(x(dim)));
            const float scale = fmaxf(warp_max(largest) / 448.0f, args.least_scale), inverse = 1.0f / scale;
            if (lane == 0) *(float*)scales.address_of(args.descale, 0) = scale;
            for (int dim = lane; dim < args.head_size; dim += 32) store(x(dim) * inverse, args.cache, page, offset, head, dim);
            continue;
        }
        for (int start = lane * NVFP4_BLOCK; start < args.head_size; start += 32 * NVFP4_BLOCK) {
            float largest = 0.0f;
            for (int dim = start; dim < start + NVFP4_BLOCK; ++dim) largest = fmaxf(largest, fabsf(x(dim)));
            const float scale = round_e4m3(largest / (6.0f * args.scale));
            const float inverse = scale == 0.0f ? 0.0f : 1.0f / (scale * args.scale);
            *scales.address_of(args.descale, start / NVFP4_BLOCK) = encode(scale, E4M3_FORMAT);
            const auto code = [&](int dim) { return encode(saturate(x(dim) * inverse, E2M1_FORMAT), E2M1_FORMAT); };
            for (int dim = start; dim < start + NVFP4_BLOCK; dim += 2) {
                *address(args.cache, page, offset, head, dim / 2) = code(dim) | code(dim + 1) << 4;
            }
        }
    }
}
