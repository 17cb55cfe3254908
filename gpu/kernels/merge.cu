// Merges partial attention results. A block takes one token and head.
#include "overlap.cuh"
#include "tensor.cuh"

extern "C" __global__ void merge(const __grid_constant__ Args args) {
    await_earlier_launch();
    const int head = blockIdx.x % args.heads, source = blockIdx.x / args.heads;
    int token = source;
    if (args.max_queries) {
        // The splits of a decode: every sequence has room for `max_queries` tokens.
        const Span queries = sequence_rows(args.cu_seqlens_q, source / args.max_queries, args.q_tokens);
        if (queries.length > args.max_queries || source % args.max_queries >= queries.length) return;
        token = queries.start + source % args.max_queries;
    }
    // An empty part is marked by either infinity.
    const auto lse = [&](int part) {
        const float value = *(const float*)address(args.lses, part, source, head);
        return value == INFINITY_F32 ? -INFINITY_F32 : value;
    };
    float top = -INFINITY_F32;
    for (int part = 0; part < args.parts; ++part) top = fmaxf(top, lse(part));

    for (int channel = threadIdx.x; channel < args.head_size; channel += blockDim.x) {
        float total = 0.0f, sum = 0.0f;
        for (int part = 0; part < args.parts; ++part) {
            if (lse(part) == -INFINITY_F32) continue;
            const float weight = exp2f((lse(part) - top) * args.lse_to_log2);
            total += weight;
            sum += weight * load(args.outs, part, source, head, channel);
        }
        store(total > 0.0f ? sum / total : 0.0f, args.out, token, head, channel);
        if (channel == 0) store(top + log2f(total) / args.lse_to_log2, args.lse, token, head);
    }
}
