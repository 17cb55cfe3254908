// Takes the state of one head through the chunks of one sequence. See `chunk.cuh`.
//
// Everything here is transposed. A warp's 16 value channels are the rows of each product, so its part of
// the state stays in its accumulators, and each result is the first operand of the next product.
#include "chunk.cuh"

constexpr int THREADS = 32 * WARPS, COLUMNS = 16 * WARPS, VALUE_PITCH = COLUMNS + 8;

struct __align__(16) Stage {
    Operands operands;
    Element v[CHUNK][VALUE_PITCH];
};
static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES);

// `count` is the number of tokens that the sequence has from `token` on.
__device__ inline void start_copies(Stage& to, const Args& args, int chunk, int head, int token, int count, int first_column) {
    const char* from = (const char*)&operands_of(args, chunk, head) + 16 * threadIdx.x;
    const unsigned into = shared_address(&to.operands) + 16 * threadIdx.x;
#pragma unroll
    for (int at = 0; at < sizeof(Operands); at += 16 * THREADS) {
        if (at + 16 * THREADS <= sizeof(Operands) || at + 16 * threadIdx.x < sizeof(Operands)) copy_async(into + at, from + at, true);
    }
#pragma unroll
    for (int piece = 0; piece < CHUNK * COLUMNS / 8; piece += THREADS) {
        const int t = (piece + threadIdx.x) / (COLUMNS / 8), column = (piece + threadIdx.x) % (COLUMNS / 8) * 8;
        const bool exists = t < count && first_column + column < args.value_size;
        copy_async(shared_address(&to.v[t][column]), exists ? address(args.v, token + t, head, first_column + column) : args.v.data, exists);
    }
}

// c += a bᵀ, where b has a row for each token. If it is triangular, the tiles above its diagonal are zeros.
template <bool IS_TRIANGULAR, int DEPTH, int PITCH>
__device__ inline void multiply_by_rows(float (&c)[8][4], const unsigned (&a)[DEPTH][4], const Element (&b)[CHUNK][PITCH]) {
    const int lane = threadIdx.x % 32;
    const unsigned first = shared_address(&b[lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]);
#pragma unroll
    for (int d = 0; d < DEPTH; ++d) {
#pragma unroll
        for (int n = IS_TRIANGULAR ? d : 0; n < 4; ++n) {
            unsigned f[4];
            load_fragments(f, first + 2 * (16 * n * PITCH + 16 * d));
            mma(c[2 * n], a[d], f[0], f[1]);
            mma(c[2 * n + 1], a[d], f[2], f[3]);
        }
    }
}

__device__ inline void update_state(float (&s)[KEYS / 8][4], const unsigned (&w)[4][4], const Operands& own) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < KEYS / 8; ++n) {
        const float2 total = *(const float2*)&own.total[8 * n + lane % 4 * 2];
        s[n][0] *= total.x, s[n][1] *= total.y, s[n][2] *= total.x, s[n][3] *= total.y;
    }
    const unsigned first = shared_address(&own.k_write[lane % 16][lane / 16 * 8]);
#pragma unroll
    for (int d = 0; d < 4; ++d) {
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            unsigned f[4];
            load_fragments_transposed(f, first + 2 * (16 * d * KEY_PITCH + 8 * n));
            mma(s[n], w[d], f[0], f[1]);
            mma(s[n + 1], w[d], f[2], f[3]);
        }
    }
}

// `v` has the chunk's values in the places of `o`. `column` is the warp's first.
__device__ inline void store_outputs(float (&o)[8][4], const unsigned (&v)[4][4], const Args& args, int token, int count, int head, int column) {
    const int lane = threadIdx.x % 32;
    if (IS_SCAN) {
#pragma unroll
        for (int at = 0; at < 32; ++at) {
            const int t = at / 4 * 8 + lane % 4 * 2 + at % 2, own = column + lane / 4 + at / 2 % 2 * 8;
            const unsigned pair = v[at / 8][at / 2 % 4];
            float& y = o[at / 4][at % 4];
            if (t < count && own < args.value_size) y = skipped_and_gated(args, y, at % 2 ? high_half(pair) : low_half(pair), token + t, head, own);
        }
    }
    char* to = address(args.out, token + lane / 4, head) + 2 * (column + lane % 4 * 2);
#pragma unroll
    for (int at = 0; at < 16; ++at) {
        unsigned pair;
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(pack(o[at / 2][at % 2 * 2], o[at / 2][at % 2 * 2 + 1])));
        const bool exists = at / 2 * 8 + lane / 4 < count && column + at % 2 * 8 < args.value_size;
        if (exists) *(unsigned*)(to + at / 2 * 8 * args.out.byte_strides[0] + at % 2 * 16) = pair;
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void chunk_scan(const __grid_constant__ Args args) {
    extern __shared__ Stage stages[];
    const int tiles = (args.value_size + COLUMNS - 1) / COLUMNS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int number = blockIdx.x / tiles / args.heads, head = blockIdx.x / tiles % args.heads;
    const int first_column = blockIdx.x % tiles * COLUMNS, column = first_column + 16 * warp;
    const Sequence sequence = sequence_of(args.states, number);
    if (sequence.is_idle) return;
    const auto start = [&](int chunk) {
        const int done = chunk * CHUNK, place = first_chunk(number, sequence.start) + chunk;
        if (done < sequence.length) start_copies(stages[chunk % STAGES], args, place, head, sequence.start + done, sequence.length - done, first_column);
    };
    const auto key_of = [&](int at) { return at / 4 * 8 + lane % 4 * 2 + at % 2; };
    const auto column_of = [&](int at) { return column + lane / 4 + at / 2 % 2 * 8; };
    const auto exists = [&](int at) { return key_of(at) < args.key_size && column_of(at) < args.value_size; };

    start(0);
    float s[KEYS / 8][4] = {};
    if (sequence.source >= 0) {
#pragma unroll
        for (int at = 0; at < KEYS / 2; ++at) {
            if (exists(at)) s[at / 4][at % 4] = load(args.states.from, sequence.source, head, key_of(at), column_of(at));
        }
    }
#pragma unroll 1
    for (int chunk = 0; chunk * CHUNK < sequence.length; ++chunk) {
        await_tiles();
        if (STAGES == 2) start(chunk + 1);
        const Stage& stage = stages[chunk % STAGES];
        unsigned state[KEYS / 16][4], v[4][4], unpredicted[4][4], written[4][4];
        float predicted[8][4] = {}, w[8][4] = {}, o[8][4] = {};
        round_weights(state, s);
        if (!IS_SCAN) multiply_by_rows<false>(predicted, state, stage.operands.k_read);
        multiply_by_rows<false>(o, state, stage.operands.q);
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            load_fragments_transposed(v[n], shared_address(&stage.v[16 * n + lane / 16 * 8 + lane % 8][16 * warp + lane / 8 % 2 * 8]));
#pragma unroll
            for (int at = 0; at < 4; ++at) {
                const float* m = &predicted[2 * n + at / 2][at % 2 * 2];
                unpredicted[n][at] = pack(low_half(v[n][at]) - m[0], high_half(v[n][at]) - m[1]);
            }
        }
        multiply_by_rows<true>(w, unpredicted, stage.operands.t);
        round_weights(written, w);
        multiply_by_rows<true>(o, written, stage.operands.p);
        update_state(s, written, stage.operands);
        store_outputs(o, v, args, sequence.start + chunk * CHUNK, sequence.length - chunk * CHUNK, head, column);
        if (STAGES == 1) {
            __syncthreads();
            start(chunk + 1);
        }
    }
#pragma unroll
    for (int at = 0; at < KEYS / 2; ++at) {
        const float x = s[at / 4][at % 4];
        char* to = address(args.states.to, sequence.target, head, key_of(at), column_of(at));
        if (!exists(at)) continue;
        if (args.states.to.dtype == F32) *(float*)to = x;
        else *(Element*)to = args.states.to.dtype == BF16 ? pack_bf16(x, 0.0f) : pack_f16(x, 0.0f);
    }
}
