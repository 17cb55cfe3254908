// TurboQuant decode for FP8 keys and 4-bit values, from a stream of tokens. The codes go from the
// packed slots straight into fragments: a dot product may take its channels in any order.
#include "hopper/token_stream.cuh"
#include "mma.cuh"
#include "turboquant_work.cuh"

constexpr int ROWS = 16, BLOCK_KEYS = 32, N_TILES = BLOCK_KEYS / 8;
// In words. A token's pitch is 4 more than a multiple of 32, which keeps the loads apart in the banks.
constexpr int VALUES = WIDTH / 4, STEP_AND_LEAST = VALUES + WIDTH / 8, PITCH = STREAM_HEADS * (STEP_AND_LEAST + 1);

typedef TokenStream<4 * PITCH, 4 * PITCH, 512 / WIDTH> Stream;
static_assert(sizeof(Stream) <= SHARED_BYTES, "the host gives too little shared memory");

// A lane has channels 4 (lane % 4) to 4 (lane % 4) + 3 of each step. Returns the scale of the row's scores.
__device__ inline float load_query(unsigned (&q)[WIDTH / 16][4], const Args& args, int request, int head,
                                   int half) {
    float x[WIDTH / 4], largest = 0.0f;
#pragma unroll
    for (int c = 0; c < WIDTH / 4; ++c) {
        const char* at = address(args.query, request, head, c / 4 * 16 + threadIdx.x % 4 * 4 + c % 4);
        const Element bits = *(const Element*)at;
        x[c] = args.query.dtype == BF16 ? from_bf16(bits) : from_f16(bits);
        largest = fmaxf(largest, fabsf(x[c]));
    }
    const float unit = query_unit(quad_max(largest)), to_units = 1.0f / unit;
#pragma unroll
    for (int c = 0; c < WIDTH / 8; ++c) {
        q[c / 2][c % 2 * 2 + half] = pack(x[2 * c] * to_units, x[2 * c + 1] * to_units);
    }
    return unit * args.scale;
}

__device__ inline unsigned widen_keys(unsigned short codes) {
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
    return pair;
}

// The lowest code of each half, as two f16. Below 1,024's exponent, the mantissa counts in ones.
__device__ inline unsigned widen_values(unsigned codes, unsigned steps, unsigned leasts) {
    unsigned pair;
    asm("{ .reg .b32 counts; sub.f16x2 counts, %1, %2; fma.rn.f16x2 %0, counts, %3, %4; }"
        : "=r"(pair)
        : "r"(codes & 0x000F000F | 0x64006400), "r"(0x64006400), "r"(steps), "r"(leasts));
    return pair;
}

__device__ inline unsigned halves(unsigned first, unsigned second, bool upper) {
    return __byte_perm(first, second, upper ? 0x7632 : 0x5410);
}

// Adds 16 keys. Column j of fragment 8 w + c is channel 64 w + 8 j + c.
__device__ inline void add_values(float (&o)[WIDTH / 8][4], const unsigned (&p)[4], const unsigned* slots) {
    const unsigned* own = slots + threadIdx.x % 4 * 2 * PITCH;
    const auto two_keys = [&](int eighth, int word, bool upper) {
        return halves(own[8 * eighth * PITCH + word], own[(8 * eighth + 1) * PITCH + word], upper);
    };
#pragma unroll
    for (int d = 0; d < WIDTH / 8; ++d) {
        unsigned v[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const unsigned codes = two_keys(i, VALUES + d / 8 * 8 + threadIdx.x % 32 / 4, d / 4 % 2);
            v[i] = widen_values(codes >> d % 4 * 4, two_keys(i, STEP_AND_LEAST, false),
                                two_keys(i, STEP_AND_LEAST, true));
        }
        mma(o[d], p, v[0], v[1]);
    }
}

extern "C" __global__ void __launch_bounds__(STREAM_THREADS)
    hopper_turboquant(const __grid_constant__ Args args) {
    extern __shared__ __align__(128) char shared_bytes[];
    Stream& stream = *(Stream*)shared_bytes;
    const int warp = warp_index(), lane = threadIdx.x % 32;
    const TurboWork work(args, blockIdx.x * STREAM_HEADS + warp % STREAM_HEADS, ROWS, BLOCK_KEYS);
    const int tiles = (work.end - work.start + BLOCK_KEYS - 1) / BLOCK_KEYS;
    stream.init();
    if (warp == STREAM_HEADS) {
        // Keys past the end repeat the last one.
        const auto locate = [&](int tile) {
            return (const char*)work.locate(args, min(work.start + tile * BLOCK_KEYS + lane, work.end - 1));
        };
        return stream.feed(tiles, locate, [](char* to, const char* from, Barrier& arrival) { copy_bulk(to, from, 4 * PITCH, arrival); });
    }

    unsigned q[WIDTH / 16][4];
    float scales[2], o[1][WIDTH / 8][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int head = work.first_head + min(8 * half + lane / 4, work.heads - 1);
        scales[half] = load_query(q, args, work.request, head, half);
    }
    Softmax<1> softmax;
    stream.for_each(tiles, [&](int tile, const char* first) {
        const unsigned* slots = (const unsigned*)first;
        float s[1][N_TILES][4] = {};
#pragma unroll
        for (int at = 0; at < N_TILES * WIDTH / 16; ++at) {
            const int n = at % N_TILES, d = at / N_TILES;
            const unsigned codes = slots[(8 * n + lane / 4) * PITCH + 4 * d + lane % 4];
            mma(s[0][n], q[d], widen_keys(codes), widen_keys(codes >> 16));
        }
        const int left = work.end - work.start - tile * BLOCK_KEYS - lane % 4 * 2;
#pragma unroll
        for (int c = 0; c < 4 * N_TILES; ++c) {
            float& score = s[0][c / 4][c % 4];
            score = c / 4 * 8 + c % 2 < left ? score * scales[c % 4 / 2] : -INFINITY_F32;
        }
        softmax.absorb(s, LOG2_E, o);
        unsigned p[N_TILES / 2][4];
        round_weights(p, s[0]);
#pragma unroll
        for (int step = 0; step < N_TILES / 2; ++step) add_values(o[0], p[step], slots + 16 * step * PITCH);
    });
    work.store(args, softmax, o[0], true,
               [&](int d, int column) { return d / 8 * 64 + column * 8 + d % 8; });
}
