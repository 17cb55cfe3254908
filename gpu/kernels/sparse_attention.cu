// Attention over listed cache rows, on tensor cores.
//
// A block takes BLOCK_HEADS heads of one query row, and one split of its lists. The gathered tile
// serves as both K and V. The launch depends on shapes alone, so a CUDA graph can replay it.
constexpr int DK = 576, DV = 512, BLOCK_HEADS = 16 * WARPS_M, THREADS = 32 * WARPS_M * WARPS_D;

#include "partial_scores.cuh"
#include "sparse_share.cuh"
#include "tile.cuh"

constexpr int N_TILES = BLOCK_KEYS / 8, D_TILES = DV / WARPS_D / 8, WARP_DK = DK / WARPS_D;

// Where the keys of a tile lie. A dead entry has null codes.
struct Keys {
    const char* codes[BLOCK_KEYS];
    const char* scales[BLOCK_KEYS];
};

struct Shared {
    Tile<BLOCK_HEADS, DK> q;
    Tile<BLOCK_KEYS, DK> kv[2];
    PartialScores<1, N_TILES> partial_scores[WARPS_M];
    Keys keys[3];  // of the tile in use, the one on its way, and the one after
    const char* q_rows[BLOCK_HEADS];
    int ends[4];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host sizes shared memory differently");

__device__ inline void load_packed(Tile<BLOCK_KEYS, DK>& tile, const Keys& keys, const Packed& cache) {
#pragma unroll 3
    for (int at = threadIdx.x; at < BLOCK_KEYS * DK / 8; at += THREADS) {
        const int key = at / (DK / 8), channel = at % (DK / 8) * 8;
        float x[8] = {};
        if (keys.codes[key] && channel < cache.width) {
            load_eight(cache, {(char*)keys.codes[key], (char*)keys.scales[key]}, channel, x);
        }
        *(uint4*)&tile.at[key][channel] = {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]),
                                           pack(x[6], x[7])};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) sparse_attention(const __grid_constant__ Args args) {
    extern __shared__ __align__(16) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    const int thread = threadIdx.x, lane = thread % 32, warp_m = thread / 32 / WARPS_D,
              warp_d = thread / 32 % WARPS_D;
    const Share share(args, shared.ends);
    const int tiles = share.tiles;

    const auto find_keys = [&](int tile) {
        if (thread >= BLOCK_KEYS || tile >= tiles) return;
        const PackedRow found = locate_if_live(share.cache(args, tile), share.entry(args, tile, thread).slot());
        shared.keys[tile % 3].codes[thread] = found.codes;
        shared.keys[tile % 3].scales[thread] = found.scales;
    };
    const auto load_keys = [&](int tile) {
        if (tile >= tiles) return;
        const Packed& cache = share.cache(args, tile);
        if (cache.coded)
            load_packed(shared.kv[tile % 2], shared.keys[tile % 3], cache);
        else
            load_tile<THREADS, true>(shared.kv[tile % 2], shared.keys[tile % 3].codes, cache.pages.dtype,
                                     cache.width);
    };

    if (thread < BLOCK_HEADS) {
        const int head = share.first_head + thread;
        shared.q_rows[thread] = head < args.heads ? address(args.q, share.row, head) : nullptr;
    }
    find_keys(0);
    find_keys(1);
    __syncthreads();
    if (tiles > 0) load_tile<THREADS, true>(shared.q, shared.q_rows, args.q.dtype, args.kv.width);

    Softmax<1> softmax;
    float o[1][D_TILES][4] = {}, top[2] = {-INFINITY_F32, -INFINITY_F32};
    // The round before the first only loads, so that the code which loads exists once.
    for (int tile = -1; tile < tiles; ++tile) {
        if (tile >= 0) await_tiles();
        load_keys(tile + 1);
        if (tile < 0) continue;
        find_keys(tile + 2);

        float s[1][N_TILES][4] = {};
        const auto& kv = shared.kv[tile % 2];
        multiply_keys<WARP_DK, DK + 8>(s, &shared.q.at[warp_m * 16][warp_d * WARP_DK],
                                       &kv.at[0][warp_d * WARP_DK]);
        shared.partial_scores[warp_m].share(s, warp_d);
        __syncthreads();
        shared.partial_scores[warp_m].add_others(s, warp_d);
#pragma unroll
        for (int c = 0; c < 4 * N_TILES; ++c) {
            float& score = s[0][c / 4][c % 4];
            score = shared.keys[tile % 3].codes[c / 4 * 8 + lane % 4 * 2 + c % 2] ? score * args.scale
                                                                                  : -INFINITY_F32;
            top[c % 4 / 2] = fmaxf(top[c % 4 / 2], score);
        }
        softmax.absorb(s, LOG2_E, o);
        multiply_values<DK + 8>(o, s, &kv.at[0][warp_d * D_TILES * 8]);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int head = share.first_head + warp_m * 16 + half * 8 + lane / 4;
        const float factor = share.finish(args, head, softmax, half, top[half], warp_d == 0);
        char* out = share.out(args, head);
        if (!out) continue;
#pragma unroll
        for (int d = 0; d < D_TILES; ++d) {
            const int column = (warp_d * D_TILES + d) * 8 + lane % 4 * 2;
            if (column >= args.v_dim) continue;
            *(unsigned*)(out + 2 * column) = pack(o[0][d][2 * half] * factor, o[0][d][2 * half + 1] * factor);
        }
    }
}
