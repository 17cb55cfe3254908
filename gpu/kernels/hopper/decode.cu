// Split-KV decode from a stream of tokens. A stage holds 16 keys, then their values.
constexpr int BLOCK_ROWS = 16, BLOCK_KEYS = 16;

#include "hopper/token_stream.cuh"
#include "work.cuh"

// The padding spreads the keys over the banks. With less than a sector of 32 bytes, the copies slow down.
constexpr int PITCH = STREAM_HEADS * DK + 16, STAGES = 384 / DK;

struct Shared {
    TokenStream<2 * STREAM_HEADS * DK, 2 * PITCH, STAGES> stream;
    Row rows[STREAM_HEADS][BLOCK_ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// A dot product may take its dims in any order, so a lane has eight neighbours of each 32.
__device__ inline void load_queries(unsigned (&q)[DK / 16][4], const Args& args, const Work& work) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int row = 8 * half + threadIdx.x % 32 / 4;
        const auto pairs =
            (const unsigned*)address(args.q, work.queries.start + work.query(args, row), work.head(args, row));
#pragma unroll
        for (int d = 0; d < DK / 8; ++d) q[d / 2][d % 2 * 2 + half] = pairs[d / 4 * 16 + threadIdx.x % 4 * 4 + d % 4];
    }
}

extern "C" __global__ void __launch_bounds__(STREAM_THREADS) hopper_decode(const __grid_constant__ Args args) {
    extern __shared__ __align__(128) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int warp = warp_index(), lane = threadIdx.x % 32;
    const Work work(args, blockIdx.x * STREAM_HEADS + warp % STREAM_HEADS);
    if (work.is_idle(args)) return;
    shared.stream.init();

    const KeyRange of_first = work.keys_of(args, 0), of_last = work.keys_of(args, BLOCK_ROWS - 1);
    const KeyRange range = {of_first.start, of_last.end}, share = work.share_of(args, range, BLOCK_KEYS);
    const int tiles = (share.end - share.start) / BLOCK_KEYS;
    if (warp == STREAM_HEADS) {
        const auto locate = [&](int tile) {
            const Slot slot(args, work, range, share.start + tile * BLOCK_KEYS + lane % BLOCK_KEYS);
            return address(lane < BLOCK_KEYS ? args.k : args.v, slot.page, slot.token, work.kv_head);
        };
        // The third stage and the cache hint each speed up an H200, and each slow down an H100.
        return shared.stream.feed(tiles, locate, args.has_fast_memory ? 0 : STAGES / 3, args.has_fast_memory);
    }

    unsigned q[DK / 16][4];
    load_queries(q, args, work);
    if (lane < BLOCK_ROWS) shared.rows[warp][lane] = work.describe(args, lane);
    __syncwarp();
    Softmax<1> softmax;
    float o[1][DK / 8][4] = {};
    shared.stream.for_each(tiles, [&](int tile, const char* keys) {
        const int key = share.start + tile * BLOCK_KEYS;
        float s[1][2][4] = {};
#pragma unroll
        for (int at = 0; at < DK / 16; ++at) {
            const int n = at % 2, d = at / 2;
            const uint4 k = ((const uint4*)keys)[(8 * n + lane / 4) * (PITCH / 8) + 4 * d + lane % 4];
            mma(s[0][n], q[2 * d], k.x, k.y);
            mma(s[0][n], q[2 * d + 1], k.z, k.w);
        }
        const float to_log2 = apply_biases(s, args, shared.rows[warp], key, args.scale, args.extent > 0);
        if (key < of_last.start || key + BLOCK_KEYS > of_first.end) {
            apply_mask(s, args, shared.rows[warp], key, work.keys.length);
        }
        softmax.absorb(s, to_log2, o);
        multiply_values<PITCH>(o, s, (const Element*)keys + BLOCK_KEYS * PITCH);
    });
    store_rows(args, work, softmax, o, 0, 0);
}
