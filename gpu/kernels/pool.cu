// Pools each group of tokens by a softmax for each channel, then normalises and rotates. A block
// takes one group.
#include "reduce.cuh"
#include "tensor.cuh"

// Positions before the call's first are in the ring.
__device__ inline float load_token(const Args& args, const Tensor& fresh, const Tensor& ring, int position,
                                   int channel) {
    if (position < args.start_pos) return load(ring, position % (args.span * args.ratio), channel);
    return load(fresh, position - args.start_pos, channel);
}

__device__ inline float pool_channel(const Args& args, int group, int channel) {
    const int own = group * args.ratio, first = max(own - (args.span - 1) * args.ratio, 0),
              end = own + args.ratio;
    const auto column = [&](int position) {
        return channel + (args.span == 2 && position >= own ? args.width : 0);
    };
    const auto logit = [&](int position) {
        const float gate = args.gates.data
                               ? load_token(args, args.gates, args.state_gates, position, column(position))
                               : 0.0f;
        return gate + (args.bias.data ? load(args.bias, position % args.ratio, column(position)) : 0.0f);
    };
    float top = -INFINITY_F32, total = 0.0f, sum = 0.0f;
    for (int position = first; position < end; ++position) top = fmaxf(top, logit(position));
    for (int position = first; position < end; ++position) total += expf(logit(position) - top);
    for (int position = first; position < end; ++position) {
        const float weight = expf(logit(position) - top) / total;
        const float value = load_token(args, args.values, args.state_values, position, column(position));
        sum += args.rounds_terms ? round_bf16(round_bf16(weight) * value) : weight * value;
    }
    return args.rounds_sum ? round_bf16(sum) : sum;
}

extern "C" __global__ void pool(const __grid_constant__ Args args) {
    __shared__ float y[MAX_WIDTH];
    const int row = blockIdx.x;
    float squares = 0.0f;
    for (int channel = threadIdx.x; channel < args.width; channel += blockDim.x) {
        y[channel] = pool_channel(args, args.start_pos / args.ratio + row, channel);
        squares += y[channel] * y[channel];
    }
    const float inverse_rms = rsqrtf(block_sum(squares) / args.width + args.eps);
    const auto normed = [&](int channel) {
        return args.norm_weight.data ? y[channel] * inverse_rms * load(args.norm_weight, channel)
                                     : y[channel];
    };
    for (int channel = threadIdx.x; channel < args.width; channel += blockDim.x) {
        float x = normed(channel);
        const int rotary = channel - (args.width - 2 * args.rope_pairs);
        if (rotary >= 0) {
            const float other = rotary % 2 ? normed(channel - 1) : -normed(channel + 1);
            x = x * load(args.rope_cos, row, rotary / 2) + other * load(args.rope_sin, row, rotary / 2);
        }
        store(x, args.out, row, channel);
    }
}
