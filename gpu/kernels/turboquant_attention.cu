// Decode attention straight from the packed cache, on f16 tensor cores.
//
// A block takes up to 16 query heads of one KV head, and one split of a request's keys. Codebook keys
// stay rotated, and the queries are rotated instead. Each key's norm scales its score in f32.
#include "partial_scores.cuh"
#include "reduce.cuh"
#include "tile.cuh"
#include "turboquant_work.cuh"

constexpr int THREADS = 32 * WARPS_D, ROWS = 16, BLOCK_KEYS = 32;
constexpr int N_TILES = BLOCK_KEYS / 8, WARP_WIDTH = MAX_WIDTH / WARPS_D, D_TILES = WARP_WIDTH / 8;
constexpr int KEY_LANES = THREADS / BLOCK_KEYS;

struct Shared {
    Tile<ROWS, MAX_WIDTH> q;
    union {
        Tile<BLOCK_KEYS, MAX_WIDTH> k;
        float raw_q[ROWS * MAX_WIDTH];
    };
    Tile<BLOCK_KEYS, MAX_WIDTH> v;
    PartialScores<1, N_TILES> partial_scores;
    float q_scales[ROWS], k_scales[BLOCK_KEYS];
    // Times sqrt(D), which brings them near 1.
    float centroids[16];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// Each row is scaled by a power of two to the middle of f16's range.
__device__ inline void load_queries(Shared& shared, const Args& args, int request, int first_head,
                                    int heads) {
    const int width = args.slot.width, lane = threadIdx.x % 32;
    for (int at = threadIdx.x; at < ROWS * width; at += THREADS) {
        shared.raw_q[at] =
            at / width < heads ? load(args.query, request, first_head + at / width, at % width) : 0.0f;
    }
    if (threadIdx.x < 16) shared.centroids[threadIdx.x] = args.slot.centroids[threadIdx.x] * sqrtf(width);
    if (args.slot.key_bits < 8) hadamard(shared.raw_q, ROWS, width);
    __syncthreads();
    for (int row = threadIdx.x / 32; row < ROWS; row += WARPS_D) {
        const float* x = &shared.raw_q[row * width];
        float largest = 0.0f;
        for (int c = lane; c < width; c += 32) largest = fmaxf(largest, fabsf(x[c]));
        const float unit = query_unit(warp_max(largest));
        for (int c = lane; c < MAX_WIDTH; c += 32)
            shared.q.at[row][c] = pack(c < width ? x[c] / unit : 0.0f, 0.0f);
        if (lane == 0)
            shared.q_scales[row] = unit * args.scale * (args.slot.key_bits < 8 ? rsqrtf(width) : 1.0f);
    }
}

// The codes of eight channels from `first` on, of which `count` exist.
__device__ inline unsigned long long eight_codes(Bytes stream, int first, int count, int bits) {
    unsigned long long codes = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (8 * i < min(count, 8) * bits) codes |= (unsigned long long)stream[first / 8 * bits + i] << 8 * i;
    }
    return codes;
}

// KEY_LANES threads share a key. A null slot becomes zeros.
__device__ inline void load_keys(Shared& shared, const TurboSlot& slot, Bytes bytes) {
    const int key = threadIdx.x / KEY_LANES;
    const float step = bytes ? half_at(bytes + slot.scale) : 0.0f,
                least = bytes ? half_at(bytes + slot.scale + 2) : 0.0f;
    float squares = 0.0f;
#pragma unroll 2
    for (int first = threadIdx.x % KEY_LANES * 8; first < MAX_WIDTH; first += 8 * KEY_LANES) {
        const int count = bytes ? slot.width - first : 0;
        const auto keys = eight_codes(bytes, first, count, slot.key_bits),
                   values = eight_codes(bytes + slot.values, first, count, slot.value_bits);
        float k[8], v[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const unsigned code = keys >> i * slot.key_bits & ((1 << slot.key_bits) - 1);
            k[i] = i >= count ? 0.0f : slot.key_bits < 8 ? shared.centroids[code] : fp8_key(slot, code);
            v[i] = i >= count ? 0.0f
                              : fmaf(unsigned(values) >> i * slot.value_bits & ((1 << slot.value_bits) - 1),
                                     step, least);
            squares += k[i] * k[i];
        }
        *(uint4*)&shared.k.at[key][first] = {pack(k[0], k[1]), pack(k[2], k[3]), pack(k[4], k[5]),
                                             pack(k[6], k[7])};
        *(uint4*)&shared.v.at[key][first] = {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]),
                                             pack(v[6], v[7])};
    }
    for (int step = 1; step < KEY_LANES; step *= 2) squares += __shfl_xor_sync(~0u, squares, step);
    if (threadIdx.x % KEY_LANES == 0) {
        shared.k_scales[key] =
            bytes && slot.key_bits < 8 ? half_at(bytes + slot.norm) * rsqrtf(squares) : 1.0f;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    turboquant_attention(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const TurboWork work(args, blockIdx.x, ROWS, BLOCK_KEYS);
    load_queries(shared, args, work.request, work.first_head, work.heads);

    Softmax<1> softmax;
    float o[1][D_TILES][4] = {};
    for (int first = work.start; first < work.end; first += BLOCK_KEYS) {
        const int key = first + threadIdx.x / KEY_LANES;
        const Bytes bytes = key < work.end ? work.locate(args, key) : nullptr;
        __syncthreads();
        load_keys(shared, args.slot, bytes);
        __syncthreads();

        float s[1][N_TILES][4] = {};
        multiply_keys<WARP_WIDTH, MAX_WIDTH + 8>(s, &shared.q.at[0][warp * WARP_WIDTH],
                                                 &shared.k.at[0][warp * WARP_WIDTH]);
        shared.partial_scores.share(s, warp);
        __syncthreads();
        shared.partial_scores.add_others(s, warp);
#pragma unroll
        for (int c = 0; c < 4 * N_TILES; ++c) {
            const int column = c / 4 * 8 + lane % 4 * 2 + c % 2;
            float& score = s[0][c / 4][c % 4];
            score = first + column < work.end
                        ? score * shared.k_scales[column] * shared.q_scales[c % 4 / 2 * 8 + lane / 4]
                        : -INFINITY_F32;
        }
        softmax.absorb(s, LOG2_E, o);
        multiply_values<MAX_WIDTH + 8>(o, s, &shared.v.at[0][warp * WARP_WIDTH]);
    }
    work.store(args, softmax, o[0], warp == 0, [&](int d, int column) { return warp * WARP_WIDTH + d * 8 + column; });
}
