// The end of a row of sparse attention: the sink joins once, and the summaries are stored.
#pragma once
#include "softmax.cuh"
#include "tensor.cuh"

// Returns the share of the weight that the keys keep. `log2_sum` is -inf for a row without keys.
__device__ inline float finish_row(const Args& args, int row, int head, float log2_sum, float top,
                                   bool stores) {
    const float sink = args.sink.data ? __fmul_rn(load(args.sink, head), LOG2_E) : -INFINITY_F32;
    if (stores) {
        float lse = log2_sum;
        if (args.lse_includes_sink) {
            lse = fmaxf(log2_sum, sink);
            if (fabsf(lse) < INFINITY_F32) lse += log2f(1.0f + exp2f(fminf(log2_sum, sink) - lse));
        }
        *(float*)address(args.lse, row, head) =
            lse == -INFINITY_F32 ? args.empty_lse : lse * args.lse_from_log2;
        *(float*)address(args.max_logits, row, head) = top;
    }
    return log2_sum == -INFINITY_F32 ? 0.0f : 1.0f / (1.0f + exp2f(sink - log2_sum));
}
