// The rows of a `Packed` cache.
#pragma once
#include "tensor.cuh"

struct PackedRow {
    char *codes, *scales;
};

__device__ inline PackedRow locate(const Packed& cache, long long slot) {
    char* page = address(cache.pages, slot / cache.page_size);
    const int row = slot % cache.page_size;
    return {page + row * cache.codes_pitch, page + cache.scales_start + row * cache.scales_pitch};
}

__device__ inline float load_scale(const Packed& cache, const char* scales, int channel) {
    const int group = channel >> cache.group_log2;
    if (cache.scale_type == F32) return ((const float*)scales)[group];
    const unsigned char code = scales[group];
    return cache.scale_type == E4M3 ? from_e4m3_pair(code).x : decode(code, E8M0_FORMAT);
}

// Eight channels, from a multiple of eight on.
__device__ inline void load_eight(const Packed& cache, PackedRow row, int channel, float (&x)[8]) {
    if (channel >= cache.coded) {
        const unsigned* pairs = (const unsigned*)(row.codes + cache.rest + 2 * (channel - cache.coded));
#pragma unroll
        for (int i = 0; i < 4; ++i) x[2 * i] = from_bf16(pairs[i]), x[2 * i + 1] = from_bf16(pairs[i] >> 16);
        return;
    }
    const float scale = load_scale(cache, row.scales, channel);
    if (cache.is_fp4) {
        const unsigned codes = *(const unsigned*)(row.codes + channel / 2);
#pragma unroll
        for (int i = 0; i < 8; ++i) x[i] = decode(codes >> 4 * i & 0xF, E2M1_FORMAT) * scale;
        return;
    }
    const unsigned* words = (const unsigned*)(row.codes + channel);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const float2 pair = from_e4m3_pair(words[i / 2] >> 16 * (i % 2));
        x[2 * i] = pair.x * scale, x[2 * i + 1] = pair.y * scale;
    }
}
