// Takes the state of one head through the chunks of one sequence. See `chunk.cuh`.
//
// Everything here is transposed. A warp's 16 value channels are the rows of each product, so its part of
// the state stays in its accumulators, and each result is the first operand of the next product.
#include "chunk_products.cuh"
#if IS_HOPPER
#include "hopper/tma.cuh"
#endif

constexpr int THREADS = 128, COLUMNS = 64;
// So many chunks are on their way before the first is used.
constexpr int AHEAD = BUFFERS > 1 ? BUFFERS - 1 : 1;

struct Stage {
    Operands operands;
    TokenRows<COLUMNS> v;
#if IS_HOPPER
    Barrier arrival;
#endif
};
static_assert(BUFFERS * sizeof(Stage) <= SHARED_BYTES);

// `count` is the number of tokens that the sequence has from `token` on.
__device__ inline void start_copies(Stage& to, const Args& args, int chunk, int head, int token, int count, int first_column) {
    const char* from = (const char*)&operands_of(args, chunk, head);
#if IS_HOPPER
    if (threadIdx.x == 0) {
        to.arrival.expect(sizeof(Operands));
        copy_bulk(&to.operands, from, sizeof(Operands), to.arrival);
    }
#else
#pragma unroll
    for (int first = 0; first < sizeof(Operands); first += 16 * THREADS) {
        const int at = first + 16 * threadIdx.x;
        if (first + 16 * THREADS <= sizeof(Operands) || at < sizeof(Operands)) copy_async(shared_address(&to.operands) + at, from + at, true);
    }
#endif
    const int t = threadIdx.x / 8, piece = threadIdx.x % 8, column = first_column + 8 * piece;
    const char* values = address(args.v, token + t, head) + 2 * column;
#pragma unroll
    for (int later = 0; later < CHUNK; later += THREADS / 8, values += THREADS / 8 * args.v.byte_strides[0]) {
        copy_async(to.v.piece(t, piece) + later * 2 * COLUMNS, values, t + later < count && column < args.value_size);
    }
}

__device__ inline void decay_state(float (&s)[KEYS / 8][4], const Operands& own) {
#pragma unroll
    for (int n = 0; n < KEYS / 8; ++n) {
        const float2 total = *(const float2*)&own.total[8 * n + threadIdx.x % 4 * 2];
        s[n][0] *= total.x, s[n][1] *= total.y, s[n][2] *= total.x, s[n][3] *= total.y;
    }
}

// `v` has the chunk's values in the places of `o`. `column` is the warp's first.
__device__ inline void store_outputs(float (&o)[8][4], const unsigned (&v)[4][4], TokenRows<COLUMNS>& tile, const Args& args,
                                     int token, int count, int head, int column) {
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
    // Once all lanes have read the warp's own columns of `tile`, those turn its fragments into pieces of 16 bytes.
    __syncwarp();
    const int first_piece = threadIdx.x / 32 * 2;
#pragma unroll
    for (int at = 0; at < 16; ++at) {
        const unsigned pair = transposed_fragment(pack(o[at / 2][at % 2 * 2], o[at / 2][at % 2 * 2 + 1]));
        ((unsigned*)(tile.bytes + tile.offset(lane / 4, first_piece + at % 2) + at / 2 * 8 * 2 * COLUMNS))[lane % 4] = pair;
    }
    __syncwarp();
    const int t = lane / 2, own = column + lane % 2 * 8;
    char* to = address(args.out, token + t, head) + 2 * own;
#pragma unroll
    for (int later = 0; later < CHUNK; later += 16) {
        const uint4 piece = *(const uint4*)(tile.bytes + tile.offset(t, first_piece + lane % 2) + later * 2 * COLUMNS);
        if (t + later < count && own < args.value_size) *(uint4*)(to + later * args.out.byte_strides[0]) = piece;
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void chunk_scan(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Stage* stages = (Stage*)shared_bytes;
    const int tiles = (args.value_size + COLUMNS - 1) / COLUMNS, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int number = blockIdx.x / tiles / args.heads, head = blockIdx.x / tiles % args.heads;
    const int first_column = blockIdx.x % tiles * COLUMNS, column = first_column + 16 * warp;
    const Sequence sequence = sequence_of(args.states, number);
    if (sequence.is_idle) return;
    const auto start = [&](int chunk) {
        const int done = chunk * CHUNK, place = first_chunk(number, sequence.start) + chunk;
        if (done < sequence.length) start_copies(stages[chunk % BUFFERS], args, place, head, sequence.start + done, sequence.length - done, first_column);
        commit_copies();
    };
    const auto key_of = [&](int at) { return at / 4 * 8 + lane % 4 * 2 + at % 2; };
    const auto column_of = [&](int at) { return column + lane / 4 + at / 2 % 2 * 8; };
    const auto exists = [&](int at) { return key_of(at) < args.key_size && column_of(at) < args.value_size; };

#if IS_HOPPER
    if (threadIdx.x < BUFFERS) stages[threadIdx.x].arrival.init(1);
    publish_to_async();
    __syncthreads();
#endif
    for (int chunk = 0; chunk < AHEAD; ++chunk) start(chunk);
    Fetched first_state[KEYS / 2];
#pragma unroll
    for (int at = 0; at < KEYS / 2; ++at) {
        first_state[at] = fetch(args.states.from, sequence.source >= 0 && exists(at), sequence.source, head, key_of(at), column_of(at));
    }
    float s[KEYS / 8][4];
#pragma unroll
    for (int at = 0; at < KEYS / 2; ++at) s[at / 4][at % 4] = first_state[at].value();
#pragma unroll 1
    for (int chunk = 0; chunk * CHUNK < sequence.length; ++chunk) {
        Stage& stage = stages[chunk % BUFFERS];
        unsigned state[KEYS / 16][4], v[4][4], unpredicted[4][4], written[4][4];
        float predicted[8][4], w[8][4], o[8][4];
        round_weights(state, s);
        // The barrier also tells that every warp is done with the last chunk's stage.
        asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
        __syncthreads();
#if IS_HOPPER
        stage.arrival.wait(chunk / BUFFERS % 2);
#endif
        if (!IS_SCAN) start_by_rows<false>(predicted, state, stage.operands.k_read, false);
        start_by_rows<false>(o, state, stage.operands.q, false);
        if (BUFFERS > 1) start(chunk + AHEAD);
        decay_state(s, stage.operands);
#pragma unroll
        for (int n = 0; n < 4; ++n) load_fragments_transposed(v[n], stage.v.piece(16 * n + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
        if (!IS_SCAN) await_product<1>(predicted);
#pragma unroll
        for (int at = 0; at < 16; ++at) {
            const unsigned pair = v[at / 4][at % 4];
            const float* m = &predicted[at / 2][at % 2 * 2];
            unpredicted[at / 4][at % 4] = IS_SCAN ? pair : pack(low_half(pair) - m[0], high_half(pair) - m[1]);
        }
        start_by_rows<true>(w, unpredicted, stage.operands.t, false);
        await_product(w);
        round_weights(written, w);
        start_by_rows<true>(o, written, stage.operands.p, true);
        start_values(s, written, stage.operands.k_write);
        await_product<1>(o);
        store_outputs(o, v, stage.v, args, sequence.start + chunk * CHUNK, sequence.length - chunk * CHUNK, head, column);
        await_product(s);
        if (BUFFERS == 1) {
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
