// Encodes rows into a packed cache. A warp takes one slot, and writes each of its bytes.
#include "packed.cuh"
#include "reduce.cuh"

__device__ inline unsigned code_of(float x, const Format& format) {
    return encode(saturate(x, format), format);
}

__device__ inline float scale_for(const Args& args, float largest) {
    if (args.cache.is_fp4)
        return decode(code_of(fmaxf(largest, 6.0f / 512.0f) / 6.0f, E4M3_FORMAT), E4M3_FORMAT);
    if (largest == 0.0f && args.zero_has_scale_1) return 1.0f;
    const float scale = fmaxf(largest, args.least_amax) / 448.0f;
    if (!args.rounds_up) return scale;
    return scale <= args.least_scale && args.zero_has_scale_1
               ? args.least_scale
               : power_of_two_from(fmaxf(scale, args.least_scale));
}

extern "C" __global__ void mla_encode(const __grid_constant__ Args args) {
    const Packed& cache = args.cache;
    const long long slot = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    if (slot >= cache.slots) return;
    const int lane = threadIdx.x % 32, group = 1 << cache.group_log2, groups = cache.coded / group;
    const bool used = slot < args.tokens;
    const auto value = [&](int channel) { return used ? load(args.rows, slot, channel) : 0.0f; };
    const PackedRow row = locate(cache, slot);

    for (int g = 0; g < groups; ++g) {
        float largest = 0.0f;
        for (int c = g * group + lane; c < (g + 1) * group; c += 32)
            largest = fmaxf(largest, fabsf(value(c)));
        const float scale = scale_for(args, warp_max(largest));
        for (int c = g * group + 2 * lane; c < (g + 1) * group; c += 64) {
            if (cache.is_fp4) {
                const auto nibble = [&](int c) { return code_of(value(c) * (1.0f / scale), E2M1_FORMAT); };
                row.codes[c / 2] = nibble(c) | nibble(c + 1) << 4;
            } else {
                for (int i = c; i < c + 2; ++i) row.codes[i] = code_of(value(i) / scale, E4M3_FORMAT);
            }
        }
        if (lane > 0) continue;
        if (cache.scale_type == F32)
            ((float*)row.scales)[g] = used ? scale : 0.0f;
        else if (!used)
            row.scales[g] = 0;
        else
            row.scales[g] =
                cache.scale_type == E4M3 ? encode(scale, E4M3_FORMAT) : encode(scale, E8M0_FORMAT);
    }
    for (int c = cache.coded + lane; c < cache.width; c += 32) {
        ((unsigned short*)(row.codes + cache.rest))[c - cache.coded] = pack_bf16(value(c), 0.0f);
    }

    // Byte scales are padded to a whole word, and a page may be padded too.
    if (cache.scale_type != F32 && groups + lane < (groups + 3) / 4 * 4) row.scales[groups + lane] = 0;
    if (slot % cache.page_size == 0) {
        for (int at = args.used_bytes + lane; at < args.page_bytes; at += 32) row.codes[at] = 0;
    }
}
