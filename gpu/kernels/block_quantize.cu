// Quantizes blocks of a row to MX, NVFP4 or 8-bit integers. A warp takes a block, and a lane two neighbours.
#include "reduce.cuh"
#include "tensor.cuh"

// How a block is scaled.
struct Scaling {
    unsigned code;
    // From a value to a code, and back.
    float factor, unit;
};

__device__ inline Scaling scaling_of(const Args& args, float amax) {
    if (args.is_int8) {
        const float reach = fmaxf(amax, args.floor);
        return {0, __fdiv_rn(127.0f, reach), __fdiv_rn(reach, 127.0f)};
    }
    if (args.is_nvfp4) {
        const float unrounded = __fmul_rn(args.global_inv, __fmul_rn(amax, 1.0f / 6.0f));
        const unsigned code = encode(saturate(unrounded, E4M3_FORMAT), E4M3_FORMAT);
        const float scale = decode(code, E4M3_FORMAT);
        const float factor = __fdiv_rn(1.0f, __fmul_rn(scale, __fdiv_rn(1.0f, args.global_inv)));
        return {code, scale == 0.0f ? 0.0f : factor, __fdiv_rn(scale, args.global_inv)};
    }
    int exponent = 0;
    const bool is_raised = 2.0f * frexpf(amax, &exponent) >= args.threshold;
    const unsigned code = amax == 0.0f ? 0 : min(max(exponent + 126 - args.top_exponent + is_raised, 0), 254);
    return {code, decode(254 - code, E8M0_FORMAT), decode(code, E8M0_FORMAT)};
}

extern "C" __global__ void block_quantize(const __grid_constant__ Args args) {
    const long long number = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
    const long long row = number / args.scale_columns;
    const int block = number % args.scale_columns, lane = threadIdx.x % 32, first = block * args.size;
    if (row >= args.scale_rows) return;
    // The padding of tiled scales has no values, and gets the code 0.
    const int size = row < args.rows && block < args.blocks ? args.size : 0;
    float amax = 0.0f;
    for (int at = lane; at < size; at += 32) amax = fmaxf(amax, fabsf(load(args.x, row, first + at)));
    const Scaling scaling = scaling_of(args, warp_max(amax));

    if (args.scale.data && lane == 0) {
        const long long tile = row / 128 * (args.scale_columns / 4) + block / 4;
        const long long place = args.is_tiled ? 512 * tile + 16 * (row % 32) + 4 * (row / 32 % 4) + block % 4 : number;
        *address(args.scale, place / args.scale_columns, place % args.scale_columns) = scaling.code;
    }
    const bool has_nibbles = sign_bit(args.elements) == 8;
    for (int pair = 2 * lane; pair < size; pair += 64) {
        unsigned both = 0;
        for (int at = pair; at < min(pair + 2, size); ++at) {
            const float scaled = __fmul_rn(load(args.x, row, first + at), scaling.factor);
            const unsigned code = encode(saturate(scaled, args.elements), args.elements);
            const float value = args.is_int8 ? roundf(scaled) : decode(code, args.elements);
            if (args.values.data) store(value * scaling.unit, args.values, row, first + at);
            if (args.q.data && !has_nibbles) *address(args.q, row, first + at) = code;
            both |= code << (at % 2 * 4);
        }
        if (args.q.data && has_nibbles) *address(args.q, row, (first + pair) / 2) = both;
    }
}
