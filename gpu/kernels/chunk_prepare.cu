// The operands of one chunk of one head. See `chunk.cuh`.
#include "chunk.cuh"

constexpr int THREADS = 128, PIECES = KEYS / 8;
// The padding keeps eight rows in different banks.
constexpr int KEY_PITCH = KEYS + 8;
// exp of this is 0 in f32. A lower γ would only swamp its neighbours in their sum.
constexpr float LEAST_GAMMA = -105.0f;

struct __align__(16) Shared {
    // As they came. Their norms and the scale are the factors below.
    Element q[CHUNK][KEY_PITCH], k[CHUNK][KEY_PITCH];
    // A: β times what each token predicts of an earlier one.
    float links[CHUNK][CHUNK + 4];
    float of_q[CHUNK], of_k[CHUNK], beta[CHUNK], gamma[CHUNK], gamma_sums[CHUNK];
#if BY_CHANNEL
    float alpha[CHUNK][KEYS];
#endif
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void unpack_eight(float (&x)[8], const Element* from) {
    const uint4 words = *(const uint4*)from;
    x[0] = low_half(words.x), x[1] = high_half(words.x), x[2] = low_half(words.y), x[3] = high_half(words.y);
    x[4] = low_half(words.z), x[5] = high_half(words.z), x[6] = low_half(words.w), x[7] = high_half(words.w);
}

template <int ROW_BYTES>
__device__ inline Element& element(SwizzledTile<CHUNK, ROW_BYTES>& tile, unsigned row, unsigned column) {
    return ((Element*)(tile.bytes + tile.offset(row, column / 8)))[column % 8];
}

__device__ inline void store_eight(Element* to, const float (&x)[8], float f) {
    *(uint4*)to = {pack(f * x[0], f * x[1]), pack(f * x[2], f * x[3]), pack(f * x[4], f * x[5]), pack(f * x[6], f * x[7])};
}

// Tokens past `count` are zeros that neither decay nor write.
__device__ inline void load_tokens(Shared& own, const Args& args, int first, int count, int head) {
    for (int at = threadIdx.x; at < CHUNK * PIECES; at += THREADS) {
        const int t = at / PIECES, key = at % PIECES * 8;
        const bool exists = t < count && key < args.key_size;
        const int token = exists ? first + t : first, channel = exists ? key : 0;
        copy_async(shared_address(&own.q[t][key]), address(args.q, token, head / args.group, channel), exists);
        copy_async(shared_address(&own.k[t][key]), address(args.k, token, head / args.group, channel), exists);
    }
    const int t = threadIdx.x % CHUNK;
    const Gates gates = fetch_gates(args, first + min(t, count - 1), head, 0);
    if (threadIdx.x < CHUNK) own.beta[t] = t < count ? beta_of(args, gates) : 0.0f;
    else own.gamma[t] = t < count ? fmaxf(gamma_of(args, gates), LEAST_GAMMA) : 0.0f;
#if BY_CHANNEL
#pragma unroll 4
    for (int at = threadIdx.x; at < CHUNK * KEYS; at += THREADS) {
        const int t = at / KEYS, key = at % KEYS;
        own.alpha[t][key] = t < count && key < args.key_size ? expf(gamma_of(args, fetch_gates(args, first + t, head, key))) : 1.0f;
    }
#endif
    await_tiles();

    const bool is_query = threadIdx.x < CHUNK;
    float squares = 0.0f, sum = 0.0f;
#pragma unroll 4
    for (int key = 0; key < KEYS; key += 8) {
        float x[8];
        unpack_eight(x, is_query ? &own.q[t][key] : &own.k[t][key]);
        squares += ((x[0] * x[0] + x[1] * x[1]) + (x[2] * x[2] + x[3] * x[3])) + ((x[4] * x[4] + x[5] * x[5]) + (x[6] * x[6] + x[7] * x[7]));
    }
    if (is_query) {
        own.of_q[t] = args.scale * norm_factor(args, squares);
#pragma unroll
        for (int s = 0; s < CHUNK; ++s) sum += s <= t ? own.gamma[s] : 0.0f;
        own.gamma_sums[t] = sum;
    } else {
        own.of_k[t] = norm_factor(args, squares);
    }
    __syncthreads();
}

#if BY_CHANNEL
// Each pair of tokens has its own decay in each channel, so this is no matrix product. Two lanes carry one
// key through the later tokens.
__device__ inline void link_tokens(Shared& own, Operands& into, bool predicts) {
    const int s = threadIdx.x / 2, first_key = threadIdx.x % 2 * 8;
    float carried[KEYS / 16][8];
#pragma unroll
    for (int piece = 0; piece < KEYS / 16; ++piece) unpack_eight(carried[piece], &own.k[s][first_key + 16 * piece]);
    const int first_of_warp = threadIdx.x / 32 * 16;
#pragma unroll 1
    for (int t = 0; t < CHUNK; ++t) {
        float read = 0.0f, predicted = 0.0f;
        if (t >= first_of_warp) {
#pragma unroll
            for (int piece = 0; piece < KEYS / 16; ++piece) {
                const int key = first_key + 16 * piece;
                float q[8], k[8];
                unpack_eight(q, &own.q[t][key]), unpack_eight(k, &own.k[t][key]);
#pragma unroll
                for (int at = 0; at < 8; ++at) {
                    if (t > s) carried[piece][at] *= own.alpha[t][key + at];
                    read += q[at] * carried[piece][at], predicted += k[at] * carried[piece][at];
                }
            }
        }
        read += __shfl_xor_sync(~0u, read, 1), predicted += __shfl_xor_sync(~0u, predicted, 1);
        if (first_key) own.links[t][s] = t > s && predicts ? predicted * own.of_k[t] * own.of_k[s] * own.beta[t] : 0.0f;
        else element(into.p, t, s) = pack(t >= s ? read * own.of_q[t] * own.of_k[s] : 0.0f, 0.0f);
    }
}

// By the last two warps. A thread takes a channel through the tokens.
__device__ inline void decay_operands(const Shared& own, Operands& into, bool predicts) {
    for (int key = threadIdx.x - CHUNK; key < KEYS; key += THREADS - CHUNK) {
        float so_far = 1.0f, rest = 1.0f;
#pragma unroll 4
        for (int t = 0, back = CHUNK - 1; t < CHUNK; ++t, --back) {
            so_far *= own.alpha[t][key];
            element(into.q, t, key) = pack(widen(own.q[t][key]) * own.of_q[t] * so_far, 0.0f);
            element(into.k_read, t, key) = pack(predicts ? widen(own.k[t][key]) * own.of_k[t] * so_far : 0.0f, 0.0f);
            element(into.k_write, back, key) = pack(widen(own.k[back][key]) * own.of_k[back] * rest, 0.0f);
            rest *= own.alpha[back][key];
        }
        into.total[key] = so_far;
    }
}
#else
// A warp takes 16 tokens against all.
__device__ inline void link_tokens(Shared& own, Operands& into, bool predicts) {
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * 16;
    float read[1][8][4] = {}, predicted[1][8][4] = {};
    multiply_keys<KEYS, KEY_PITCH>(read, own.q[first], own.k[0]);
    multiply_keys<KEYS, KEY_PITCH>(predicted, own.k[first], own.k[0]);
#pragma unroll
    for (int at = 0; at < 32; at += 2) {
        const int t = first + lane / 4 + at / 2 % 2 * 8, s = at / 4 * 8 + lane % 4 * 2;
        float p[2], link[2];
#pragma unroll
        for (int next = 0; next < 2; ++next) {
            const float decay = s + next <= t ? own.of_k[s + next] * expf(own.gamma_sums[t] - own.gamma_sums[s + next]) : 0.0f;
            p[next] = read[0][at / 4][at % 4 + next] * own.of_q[t] * decay;
            link[next] = s + next < t && predicts ? predicted[0][at / 4][at % 4 + next] * own.of_k[t] * decay * own.beta[t] : 0.0f;
        }
        *(unsigned*)&element(into.p, t, s) = pack(p[0], p[1]);
        *(float2*)&own.links[t][s] = {link[0], link[1]};
    }
}

// By the last two warps.
__device__ inline void decay_operands(const Shared& own, Operands& into, bool predicts) {
    const float whole = own.gamma_sums[CHUNK - 1];
#pragma unroll 2
    for (int at = threadIdx.x - CHUNK; at < CHUNK * PIECES; at += THREADS - CHUNK) {
        const int t = at / PIECES, key = at % PIECES * 8;
        const float so_far = expf(own.gamma_sums[t]), rest = expf(whole - own.gamma_sums[t]);
        float q[8], k[8];
        unpack_eight(q, &own.q[t][key]), unpack_eight(k, &own.k[t][key]);
        store_eight(&element(into.q, t, key), q, own.of_q[t] * so_far);
        store_eight(&element(into.k_read, t, key), k, predicts ? own.of_k[t] * so_far : 0.0f);
        store_eight(&element(into.k_write, t, key), k, own.of_k[t] * rest);
    }
    for (int key = threadIdx.x - CHUNK; key < KEYS; key += THREADS - CHUNK) into.total[key] = expf(whole);
}
#endif

// T = (I + A)⁻¹ diag(β), by the first two warps. A thread substitutes forward through one column.
__device__ inline void solve(const Shared& own, Operands& into) {
    const int column = threadIdx.x;
    const float beta = own.beta[column];
    float x[CHUNK] = {};
#pragma unroll
    for (int t = 0; t < CHUNK; ++t) {
        float sums[4] = {};
#pragma unroll
        for (int s = 0; s < t; s += 4) {
            const float4 links = *(const float4*)&own.links[t][s];
            sums[0] += links.x * x[s], sums[1] += links.y * x[s + 1], sums[2] += links.z * x[s + 2], sums[3] += links.w * x[s + 3];
        }
        x[t] = (t == column ? beta : 0.0f) - ((sums[0] + sums[1]) + (sums[2] + sums[3]));
        element(into.t, t, column) = pack(x[t], 0.0f);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void chunk_prepare(const __grid_constant__ Args args) {
    extern __shared__ Shared shared_memory[];
    const int chunk = blockIdx.x / args.heads, head = blockIdx.x % args.heads;
    const int number = find_sequence(args.states, chunk, first_chunk);
    const Sequence sequence = sequence_of(args.states, number);
    const int first = (chunk - first_chunk(number, sequence.start)) * CHUNK;
    if (sequence.is_idle || first >= sequence.length) return;

    Operands& into = operands_of(args, chunk, head);
    const bool predicts = args.gate != SCAN_GATE;
    load_tokens(shared_memory[0], args, sequence.start + first, min(sequence.length - first, CHUNK), head);
    link_tokens(shared_memory[0], into, predicts);
    __syncthreads();
    if (threadIdx.x < CHUNK) solve(shared_memory[0], into);
    else decay_operands(shared_memory[0], into, predicts);
}
