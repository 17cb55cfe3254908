// The delta rule and the scan, token by token in f32. A decode reads and writes each state once.
//
// The value channels of a head do not depend on one another. A block takes 32 of them, and four lanes hold
// the KEYS entries of one in their registers.
#include "recurrence.cuh"
#include "reduce.cuh"

constexpr int WARPS = 4, COLUMNS = 8 * WARPS, QUADS = KEYS / 16;

struct __align__(16) Token {
    float q[KEYS], k[KEYS], alpha[KEYS], beta;
};

// A lane has four neighbours of every 16 key channels.
__device__ inline int key_of(int at) { return at / 4 * 16 + threadIdx.x % 4 * 4 + at % 4; }

__device__ inline float quad_sum(float x) {
    x += __shfl_xor_sync(~0u, x, 1);
    return x + __shfl_xor_sync(~0u, x, 2);
}

__device__ inline void load_state(float (&s)[4 * QUADS], const Args& args, long long entry, int head, int column) {
    const Tensor& from = args.states.from;
    const char* first = address(from, entry, head, 0, column);
    if (args.has_key_vectors) {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; at += 4) *(float4*)&s[at] = *(const float4*)(first + 4 * key_of(at));
    } else if (from.dtype == F32) {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) {
            if (key_of(at) < args.key_size) s[at] = *(const float*)(first + key_of(at) * from.byte_strides[2]);
        }
    } else {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; ++at) {
            const auto* code = (const unsigned short*)(first + key_of(at) * from.byte_strides[2]);
            if (key_of(at) < args.key_size) s[at] = from.dtype == BF16 ? from_bf16(*code) : from_f16(*code);
        }
    }
}

__device__ inline void store_state(const float (&s)[4 * QUADS], const Args& args, long long entry, int head, int column) {
    const Tensor& to = args.states.to;
    char* first = address(to, entry, head, 0, column);
    if (args.has_key_vectors) {
#pragma unroll
        for (int at = 0; at < 4 * QUADS; at += 4) {
            *(float4*)(first + 4 * key_of(at)) = {s[at], s[at + 1], s[at + 2], s[at + 3]};
        }
        return;
    }
    first += key_of(0) * to.byte_strides[2];
#pragma unroll
    for (int at = 0; at < 4 * QUADS; ++at) {
        if (key_of(at) >= args.key_size) break;
        if (to.dtype == F32) *(float*)first = s[at];
        else *(unsigned short*)first = to.dtype == BF16 ? pack_bf16(s[at], 0.0f) : pack_f16(s[at], 0.0f);
        first += (at % 4 == 3 ? 13 : 1) * to.byte_strides[2];
    }
}

// One warp prepares one token.
__device__ inline void prepare(Token& into, const Args& args, int token, int head) {
    const int lane = threadIdx.x % 32, key_head = head / args.group;
    Fetched raw_q[KEYS / 32], raw_k[KEYS / 32];
#pragma unroll
    for (int at = 0; at < KEYS / 32; ++at) {
        const int key = lane + 32 * at;
        raw_q[at] = fetch(args.q, key < args.key_size, token, key_head, key);
        raw_k[at] = fetch(args.k, key < args.key_size, token, key_head, key);
    }
    const Gates gates = fetch_gates(args, token, head, 0);
    const float beta = beta_of(args, gates), alpha = expf(gamma_of(args, gates));
    float q[KEYS / 32], k[KEYS / 32], q_squares = 0.0f, k_squares = 0.0f;
#pragma unroll
    for (int at = 0; at < KEYS / 32; ++at) {
        q[at] = raw_q[at].value(), k[at] = raw_k[at].value();
        q_squares += q[at] * q[at], k_squares += k[at] * k[at];
    }
#pragma unroll 1
    for (int key = lane; key < KEYS; key += 32) {
        into.alpha[key] = args.is_by_channel ? expf(gamma_of(args, fetch_gates(args, token, head, min(key, args.key_size - 1)))) : alpha;
    }
    const float of_q = args.scale * norm_factor(args, warp_sum(q_squares)), of_k = norm_factor(args, warp_sum(k_squares));
#pragma unroll
    for (int at = 0; at < KEYS / 32; ++at) into.q[lane + 32 * at] = q[at] * of_q, into.k[lane + 32 * at] = k[at] * of_k;
    if (lane == 0) into.beta = beta;
}

// Returns what the query reads.
__device__ inline float step(float (&s)[4 * QUADS], const Token& token, float v, bool predicts) {
    float predicted[4] = {}, read[4] = {};
#pragma unroll
    for (int at = 0; at < 4 * QUADS; at += 4) {
        const float4 alpha = *(const float4*)&token.alpha[key_of(at)], k = *(const float4*)&token.k[key_of(at)];
        s[at] *= alpha.x, s[at + 1] *= alpha.y, s[at + 2] *= alpha.z, s[at + 3] *= alpha.w;
        predicted[0] += k.x * s[at], predicted[1] += k.y * s[at + 1], predicted[2] += k.z * s[at + 2], predicted[3] += k.w * s[at + 3];
    }
    const float m = quad_sum((predicted[0] + predicted[1]) + (predicted[2] + predicted[3]));
    const float w = token.beta * (predicts ? v - m : v);
#pragma unroll
    for (int at = 0; at < 4 * QUADS; at += 4) {
        const float4 q = *(const float4*)&token.q[key_of(at)], k = *(const float4*)&token.k[key_of(at)];
        s[at] += k.x * w, s[at + 1] += k.y * w, s[at + 2] += k.z * w, s[at + 3] += k.w * w;
        read[0] += q.x * s[at], read[1] += q.y * s[at + 1], read[2] += q.z * s[at + 2], read[3] += q.w * s[at + 3];
    }
    return quad_sum((read[0] + read[1]) + (read[2] + read[3]));
}

extern "C" __global__ __launch_bounds__(32 * WARPS, RESIDENT) void recurrent(const __grid_constant__ Args args) {
    __shared__ Token tokens[WARPS];
    const int tiles = (args.value_size + COLUMNS - 1) / COLUMNS;
    const int number = blockIdx.x / tiles / args.heads, head = blockIdx.x / tiles % args.heads;
    const int column = blockIdx.x % tiles * COLUMNS + threadIdx.x / 4, warp = threadIdx.x / 32;
    const bool exists = column < args.value_size;
    const Sequence sequence = sequence_of(args.states, number);
    if (sequence.is_idle) return;

    __align__(16) float s[4 * QUADS] = {};
    if (exists && sequence.source >= 0) load_state(s, args, sequence.source, head, column);
    // An empty sequence passes through once, to store the state that it started with.
#pragma unroll 1
    for (int at = 0; at < max(sequence.length, 1); ++at) {
        const int token = sequence.start + at;
        if (at < sequence.length) {
            const Fetched raw_v = fetch(args.v, exists, token, head, column);
            if (at % WARPS == 0) {
                __syncthreads();
                if (at + warp < sequence.length) prepare(tokens[warp], args, token + warp, head);
                __syncthreads();
            }
            const float v = raw_v.value(), y = step(s, tokens[at % WARPS], v, args.gate != SCAN_GATE);
            if (exists && threadIdx.x % 4 == 0) store(skipped_and_gated(args, y, v, token, head, column), args.out, token, head, column);
        }
        const bool is_last = at + 1 >= sequence.length;
        const long long target = args.states.columns ? slot_in(args.states, number, at) : is_last ? sequence.target : -1;
        if (exists && target >= 0) store_state(s, args, target, head, column);
    }
}
