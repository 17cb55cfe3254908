// A warp routes one token. Each lane owns every 32nd expert, and offers its best in each round.
#include "reduce.cuh"
#include "tensor.cuh"

// The groups' merits go after the keys. Of equal groups, the lower one is kept.
__device__ inline void exclude_groups(const Args& args, float* keys) {
    const int size = args.group_size, groups = args.experts / size;
    float* merits = keys + args.experts;
    __syncwarp();
    for (int group = threadIdx.x; group < groups; group += 32) {
        float best = -INFINITY_F32, second = -INFINITY_F32;
        for (int expert = group * size; expert < (group + 1) * size; ++expert)
            second = fmaxf(second, fminf(best, keys[expert])), best = fmaxf(best, keys[expert]);
        merits[group] = args.counted_keys == 2 ? best + second : best;
    }
    __syncwarp();
    for (int expert = threadIdx.x; expert < args.experts; expert += 32) {
        const int own = expert / size;
        int better = 0;
        for (int group = 0; group < groups; ++group)
            better += merits[group] > merits[own] || (merits[group] == merits[own] && group < own);
        if (better >= args.kept_groups) keys[expert] = -INFINITY_F32;
    }
}

extern "C" __global__ void moe_route(const Args args) {
    extern __shared__ float keys[];
    const int token = blockIdx.x, lane = threadIdx.x;
    float top = -INFINITY_F32, sum = 0.0f;
    for (int expert = lane; expert < args.experts; expert += 32)
        top = fmaxf(top, load(args.logits, token, expert));
    top = warp_max(top);
    for (int expert = lane; expert < args.experts; expert += 32)
        sum += expf(load(args.logits, token, expert) - top);
    sum = warp_sum(sum);
    const auto score = [&](int expert) {
        const float logit = load(args.logits, token, expert);
        const float p = args.is_sigmoid ? 1.0f / (1.0f + expf(-logit)) : expf(logit - top) / sum;
        return p == p ? p : 0.0f;
    };
    for (int expert = lane; expert < args.experts; expert += 32)
        keys[expert] = score(expert) + (args.bias.data ? load(args.bias, expert) : 0.0f);

    if (args.kept_groups * args.group_size < args.experts) exclude_groups(args, keys);

    float total = 0.0f;
    for (int choice = 0; choice < args.top_k; ++choice) {
        float key = -INFINITY_F32;
        int best = 0;
        for (int expert = lane; expert < args.experts; expert += 32)
            if (keys[expert] > key) key = keys[expert], best = expert;
        best = __reduce_min_sync(~0u, key == warp_max(key) ? best : args.experts);
        if (best % 32 == lane) keys[best] = -INFINITY_F32;
        if (choice % 32 == lane) store_index(best, args.topk_ids, token, choice);
        total += score(best);
    }
    const float divisor = args.renormalizes && total != 0.0f ? total : 1.0f;
    for (int choice = lane; choice < args.top_k; choice += 32)
        store(score(load_index(args.topk_ids, token, choice)) / divisor * args.routed_scale,
              args.topk_weights, token, choice);
}
