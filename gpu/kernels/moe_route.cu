// A warp routes one token. Each lane owns every 32nd expert, and offers its best in each round.
#include "reduce.cuh"
#include "tensor.cuh"

// The values of `Scoring`.
constexpr int SOFTMAX = 0, SIGMOID = 1;

__device__ inline float softplus(float x) { return (x > 0.0f ? x : 0.0f) + log1pf(expf(-fabsf(x))); }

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

// The expert with the best key, which then competes no more. Of equal ones, the lower is taken.
__device__ inline int take_best(const Args& args, float* keys) {
    float key = -INFINITY_F32;
    int best = 0;
    for (int expert = threadIdx.x; expert < args.experts; expert += 32)
        if (keys[expert] > key) key = keys[expert], best = expert;
    best = __reduce_min_sync(~0u, key == warp_max(key) ? best : args.experts);
    if (best % 32 == threadIdx.x) keys[best] = -INFINITY_F32;
    return best;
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
        const float p = args.scoring == SOFTMAX   ? expf(logit - top) / sum
                        : args.scoring == SIGMOID ? 1.0f / (1.0f + expf(-logit))
                                                  : sqrtf(softplus(logit));
        return p == p ? p : 0.0f;
    };
    for (int expert = lane; expert < args.experts; expert += 32)
        keys[expert] = score(expert) + (args.bias.data ? load(args.bias, expert) : 0.0f);

    if (args.kept_groups * args.group_size < args.experts) exclude_groups(args, keys);

    const int count = args.top_k + args.shared_experts;
    float highest = -INFINITY_F32;
    for (int choice = 0; choice < count; ++choice) {
        const int expert = choice >= args.top_k    ? args.experts + choice - args.top_k
                           : args.hash_table.data ? load_index(args.hash_table, load_index(args.token_ids, token), choice)
                                                   : take_best(args, keys);
        if (choice % 32 == lane) store_index(expert, args.topk_ids, token, choice);
        highest = fmaxf(highest, load(args.logits, token, expert));
    }
    // With shared experts, a sigmoid counts as a share of the largest, which f32 always holds.
    const auto weight = [&](int expert) {
        if (args.shared_experts == 0) return score(expert);
        const float share = expf(softplus(-highest) - softplus(-load(args.logits, token, expert)));
        return share == share ? share : 0.0f;
    };
    float total = 0.0f;
    for (int choice = lane; choice < count; choice += 32) total += weight(load_index(args.topk_ids, token, choice));
    total = warp_sum(total);
    const float divisor = args.renormalizes && total != 0.0f ? total : 1.0f;
    for (int choice = lane; choice < count; choice += 32) {
        const int expert = load_index(args.topk_ids, token, choice);
        const float factor = args.expert_scale.data ? load(args.expert_scale, expert) : 1.0f;
        store(weight(expert) / divisor * factor * args.routed_scale, args.topk_weights, token, choice);
    }
}
