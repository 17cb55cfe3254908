// Merges partial attention results. A block takes one token and head, and a thread four channels at a time.
#include "overlap.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

// Whether each four channels are one aligned load.
__device__ inline bool has_fours(const Args& args) {
    const Tensor& t = args.outs;
    const bool is_aligned = ((long long)t.data | t.byte_strides[0] | t.byte_strides[1] | t.byte_strides[2]) % 16 == 0;
    return t.dtype == F32 && t.byte_strides[3] == 4 && is_aligned && args.head_size % 4 == 0;
}

extern "C" __global__ void merge(const __grid_constant__ Args args) {
    const int head = blockIdx.x % args.heads, source = blockIdx.x / args.heads;
    int token = source;
    bool exists = true;
    if (args.max_queries) {
        // The splits of a decode: every sequence has room for `max_queries` tokens.
        const Span queries = sequence_rows(args.cu_seqlens_q, source / args.max_queries, args.q_tokens);
        exists = queries.length <= args.max_queries && source % args.max_queries < queries.length;
        token = queries.start + source % args.max_queries;
    }
    await_earlier_launch();
    if (!exists) return;
    // An empty part is marked by either infinity.
    const char* lses = address(args.lses, 0, source, head);
    const auto lse = [&](int part) {
        const float value = *(const float*)(lses + part * args.lses.byte_strides[0]);
        return value == INFINITY_F32 ? -INFINITY_F32 : value;
    };
    float top = -INFINITY_F32;
    for (int part = threadIdx.x % 32; part < args.parts; part += 32) top = fmaxf(top, lse(part));
    top = warp_max(top);

    for (int first = 4 * threadIdx.x; first < args.head_size; first += 4 * blockDim.x) {
        float total = 0.0f, sums[4] = {};
        const auto add = [&](int part, float4 values) {
            const bool is_empty = lse(part) == -INFINITY_F32;
            const float weight = exp2f((lse(part) - top) * args.lse_to_log2), four[4] = {values.x, values.y, values.z, values.w};
            total += is_empty ? 0.0f : weight;
#pragma unroll
            for (int at = 0; at < 4; ++at) sums[at] = is_empty ? sums[at] : fmaf(weight, four[at], sums[at]);
        };
        if (has_fours(args)) {
            const char* from = address(args.outs, 0, source, head, first);
#pragma unroll 4
            for (int part = 0; part < args.parts; ++part) add(part, *(const float4*)(from + part * args.outs.byte_strides[0]));
        } else {
#pragma unroll 1
            for (int part = 0; part < args.parts; ++part) {
                const auto value = [&](int at) { return load(args.outs, part, source, head, min(first + at, args.head_size - 1)); };
                add(part, {value(0), value(1), value(2), value(3)});
            }
        }
        if (first == 0) store(top + log2f(total) / args.lse_to_log2, args.lse, token, head);
#pragma unroll 1
        for (int at = 0; at < 4 && first + at < args.head_size; ++at) {
            const float sum = at == 0 ? sums[0] : at == 1 ? sums[1] : at == 2 ? sums[2] : sums[3];
            store(total > 0.0f ? sum / total : 0.0f, args.out, token, head, first + at);
        }
    }
}
