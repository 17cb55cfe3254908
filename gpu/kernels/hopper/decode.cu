// Split-KV decode from a stream of tokens. A stage holds 16 keys, then their values.
constexpr int BLOCK_ROWS = 16, BLOCK_KEYS = 16;

#include "hopper/token_stream.cuh"
#include "work.cuh"

// Rows are an odd number of 128-byte lines apart, so that TMA's swizzle spreads the keys over the banks.
// Less padding would do that too, but copies to a part of a line are slower.
constexpr int HEAD_LINES = DK / 64, ROW_BYTES = 128 * STREAM_HEADS * HEAD_LINES, PITCH = ROW_BYTES + 128;
constexpr int STAGES = DK == 64 ? 5 : 3;

struct Shared {
    TokenStream<ROW_BYTES, PITCH, STAGES> stream;
    Row rows[STREAM_HEADS][BLOCK_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Where 16 bytes of a head lie in a row of a stage. `first` is that head in the first row.
__device__ inline unsigned piece_of(const char* first, int row, int piece) {
    const unsigned at = shared_address(first) + row * PITCH + 16 * piece;
    return at ^ at / 128 % 8 * 16;
}

__device__ inline void load_queries(unsigned (&q)[DK / 16][4], const Args& args, const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = 8 * half + threadIdx.x % 32 / 4;
        const auto pairs =
            (const unsigned*)address(args.q, work.queries.start + work.query(args, row), work.head(args, row));
#pragma unroll
        for (int d = 0; d < DK / 8; ++d) q[d / 2][d % 2 * 2 + half] = pairs[4 * d + threadIdx.x % 4];
    }
}

// The maps are by dim, line of a token, token and page.
extern "C" __global__ void __launch_bounds__(STREAM_THREADS)
    hopper_decode(const __grid_constant__ Args args, const __grid_constant__ TensorMap k, const __grid_constant__ TensorMap v) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int warp = warp_index(), lane = threadIdx.x % 32;
    const Work work(args, blockIdx.x * STREAM_HEADS + warp % STREAM_HEADS);
    if (work.is_idle(args)) return;
    shared.stream.init();

    const KeyRange of_first = work.keys_of(args, 0), of_last = work.keys_of(args, BLOCK_ROWS - 1);
    const KeyRange range = {of_first.start, of_last.end}, share = work.share_of(args, range, BLOCK_KEYS);
    const int tiles = (share.end - share.start) / BLOCK_KEYS;
    if (warp == STREAM_HEADS) {
        const auto locate = [&](int tile) { return Slot(args, work, range, share.start + tile * BLOCK_KEYS + lane % BLOCK_KEYS); };
        const auto copy = [&](char* to, Slot slot, Barrier& arrival) {
            copy_box(shared_address(to), lane < BLOCK_KEYS ? k : v, arrival, 0, work.kv_head * HEAD_LINES, slot.token, slot.page);
        };
        // With all stages on their way at once, the memory is slower.
        return shared.stream.feed(tiles, locate, copy, 1);
    }

    unsigned q[DK / 16][4];
    load_queries(q, args, work);
    if (lane < BLOCK_ROWS) shared.rows[warp][lane] = work.describe(args, lane);
    __syncwarp();
    Softmax<1> softmax;
    float o[1][DK / 8][4] = {};
    shared.stream.for_each(tiles, [&](int tile, const char* first) {
        const int key = share.start + tile * BLOCK_KEYS;
        float s[1][2][4] = {};
        unsigned b[4], p[1][4];
#pragma unroll
        for (int d = 0; d < DK / 16; ++d) {
            load_fragments(b, piece_of(first, lane % 8 + lane / 16 * 8, 2 * d + lane / 8 % 2));
            mma(s[0][0], q[d], b[0], b[1]);
            mma(s[0][1], q[d], b[2], b[3]);
        }
        const float to_log2 = apply_biases(s, args, shared.rows[warp], key, args.scale, args.extent > 0);
        if (key < of_last.start || key + BLOCK_KEYS > of_first.end) {
            apply_mask(s, args, shared.rows[warp], key, work.keys.length);
        }
        softmax.absorb(s, to_log2, o);
        round_weights(p, s[0]);
#pragma unroll
        for (int d = 0; d < DK / 8; d += 2) {
            load_fragments_transposed(b, piece_of(first, BLOCK_KEYS + lane % 16, d + lane / 16));
            mma(o[0][d], p[0], b[0], b[1]);
            mma(o[0][d + 1], p[0], b[2], b[3]);
        }
    });
    store_rows(args, work, softmax, o, 0, 0);
}
