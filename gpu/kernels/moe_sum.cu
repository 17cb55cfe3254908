// Adds up a token's slots, for one channel. A slot without an expert was never written.
#include "tensor.cuh"

extern "C" __global__ void moe_sum(const Args args) {
    const long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    const int token = at / args.width, channel = at % args.width;
    if (token >= args.rows) return;
    float sum = 0.0f;
    for (int choice = 0; choice < args.top_k; ++choice)
        if (load_index(args.topk_ids, token, choice) >= 0)
            sum += load(args.from, token * args.top_k + choice, channel);
    store(sum, args.to, token, channel);
}
