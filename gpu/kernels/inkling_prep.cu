// Inkling's preparation of Q, K, V and the relative logits, in f32 with one rounding at the end.
// A block takes one token, and a warp one head at a time.
#include "tensor.cuh"

struct Token {
    int row, sequence, index, position;

    __device__ explicit Token(const Args& args) : row(blockIdx.x), sequence(0) {
        for (int after = args.sequences; after - sequence > 1;) {
            const int middle = (sequence + after) / 2;
            (load_index(args.cu_seqlens_q, middle) <= row ? sequence : after) = middle;
        }
        index = row - sequence_rows(args.cu_seqlens_q, sequence, 0).start;
        position = index + (args.start_pos.data ? load_index(args.start_pos, sequence) : 0);
    }
};

__device__ float convolve(const Args& args, const Token& token, const Tensor& raw, const Tensor& weight,
                          const Tensor& state, int head, int dim) {
    const int channel = head * args.head_size + dim;
    float sum = load(raw, token.row, head, dim);
    for (int back = min(args.taps - 1, token.position); back >= 0; --back) {
        const int tap = args.taps - 1 - back;
        if (back <= token.index) {
            sum += load(weight, channel, tap) * load(raw, token.row - back, head, dim);
        } else if (state.data) {
            sum += load(weight, channel, tap) * load(state, token.sequence, tap + token.index, channel);
        }
    }
    return sum;
}

// Stores factor * rms(value, weight). `value` gives a dim, and is called twice for each.
template <typename Value>
__device__ void normalise(const Args& args, Value value, const Tensor& weight, float factor,
                          const Tensor& out, int head) {
    float squares = 0.0f;
    for (int dim = threadIdx.x % 32; dim < args.head_size; dim += 32) squares += value(dim) * value(dim);
    for (int lanes = 16; lanes > 0; lanes /= 2) squares += __shfl_xor_sync(~0u, squares, lanes);
    factor /= sqrtf(squares / args.head_size + args.eps);
    for (int dim = threadIdx.x % 32; dim < args.head_size; dim += 32) {
        store(value(dim) * factor * load(weight, dim), out, blockIdx.x, head, dim);
    }
}

extern "C" __global__ void inkling_prep(const __grid_constant__ Args args) {
    const Token token(args);
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const float tau = 1.0f + args.alpha * logf(fmaxf(1.0f, (token.position + 1.0f) / args.n_floor));

    for (int head = warp; head < args.q_heads; head += warps) {
        const auto q = [&](int dim) { return load(args.q, token.row, head, dim); };
        normalise(args, q, args.q_norm_weight, tau, args.q_out, head);
        for (int distance = lane; distance < args.extent; distance += 32) {
            float sum = 0.0f;
            for (int a = 0; a < args.rank; ++a) {
                sum += load(args.r, token.row, head, a) * load(args.rel_proj, a, distance);
            }
            store(tau * sum, args.rel_logits, token.row, head, distance);
        }
    }
    for (int head = warp; head < args.kv_heads; head += warps) {
        const auto k = [&](int dim) {
            return convolve(args, token, args.k, args.k_conv_weight, args.k_conv_state, head, dim);
        };
        normalise(args, k, args.k_norm_weight, 1.0f, args.k_out, head);
        for (int dim = lane; dim < args.head_size; dim += 32) {
            const float v = convolve(args, token, args.v, args.v_conv_weight, args.v_conv_state, head, dim);
            store(v, args.v_out, token.row, head, dim);
        }
    }
}
