// Attention over listed cache rows. A block takes 64 heads of one query row, and one split of its
// lists. One group of warps gathers the rows, and dequantizes them if they are PACKED.
constexpr int DK = 576, BLOCK_HEADS = 64, BLOCK_KEYS = 64, THREADS = 384;

#include "hopper/roles.cuh"
#include "hopper/wide_heads.cuh"
#include "sparse_share.cuh"

typedef SwizzledTile<64, 2 * DK> Rows;

// The gathered tile serves as both K and V.
struct Gathered {
    Rows (&stages)[2];
    Ring<2>& ring;

    __device__ const Rows& await(unsigned turn) {
        ring.await(turn);
        publish_to_async();
        return stages[turn % 2];
    }

    __device__ void release(unsigned turn) { ring.release(turn); }
};

struct Shared {
    Rows q, kv[2];
    Handover handover;
    Ring<2> ring;
    // A bit for each key of a stage.
    alignas(8) unsigned short live[2][4];
    int ends[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// A warp has 16 rows of a tile. Eight lanes share a row, so a lane has a part of four.
__device__ inline int own_row(int i) { return threadIdx.x / 32 * 16 + 4 * i + threadIdx.x % 32 / 8; }

// Starts the copy of a row's pieces from panel FIRST on. A null row becomes zeros.
template <int FIRST = 0>
__device__ inline void copy_row(Rows& tile, int row, const char* from, int width) {
#pragma unroll
    for (int panel = FIRST; panel < Rows::PANELS; ++panel) {
        const int piece = 8 * panel + threadIdx.x % 8;
        copy_async(tile.piece(row, piece), from + 16 * (piece - 8 * FIRST), from && 8 * piece < width);
    }
}

// A lane's part of a row of 512 E4M3 codes, which have an f32 scale for each 128.
struct Codes {
    static constexpr int PANELS = 8;
    uint2 codes[PANELS];
    float4 scales;

    __device__ void fetch(const char* row, int scales_start) {
        *this = {};
        if (!row) return;
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) codes[panel] = __ldg((const uint2*)row + 8 * panel + threadIdx.x % 8);
        scales = __ldg((const float4*)(row + scales_start));
    }

    __device__ void dequantize(Rows& tile, int row) const {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            const float scale = panel < 2 ? scales.x : panel < 4 ? scales.y : panel < 6 ? scales.z : scales.w;
            const auto pair = [&](unsigned two) {
                const float2 values = from_e4m3_pair(two);
                return pack(values.x * scale, values.y * scale);
            };
            const uint2 eight = codes[panel];
            tile.store(row, 8 * panel + threadIdx.x % 8,
                       {pair(eight.x), pair(eight.x >> 16), pair(eight.y), pair(eight.y >> 16)});
        }
    }
};

// `found` is the row of key lane % 16 among the warp's.
__device__ inline const char* own_part(const char* found, int i) {
    return (const char*)__shfl_sync(~0u, (unsigned long long)found, own_row(i) % 16);
}

// Lists are read two tiles ahead, and codes one.
__device__ inline void gather(Shared& shared, const Args& args, const Share& share) {
    const int key = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    const char* found = locate_if_live(share.cache(args, 0), share.slot(args, 0, key)).codes;
    long long next_slot = share.slot(args, 1, key);
#pragma unroll 1
    for (int i = 0; i < 4 && share.tiles > 0; ++i) {
        const int head = share.first_head + own_row(i);
        copy_row(shared.q, own_row(i), head < args.heads ? address(args.q, share.row, head) : nullptr, args.kv.width);
    }
    Codes codes[4];
#pragma unroll
    for (int i = 0; i < 4 * PACKED; ++i) codes[i].fetch(own_part(found, i), share.cache(args, 0).scales_start);

    for (int tile = 0; tile < share.tiles; ++tile) {
        const Packed &cache = share.cache(args, tile), &next_cache = share.cache(args, tile + 1);
        const char* next = locate_if_live(next_cache, next_slot).codes;
        next_slot = share.slot(args, tile + 2, key);

        Barrier& full = shared.ring.claim(tile);
        Rows& stage = shared.kv[tile % 2];
        const unsigned live = __ballot_sync(~0u, found != nullptr);
        if (threadIdx.x % 32 == 0) shared.live[tile % 2][threadIdx.x / 32] = live;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const char* row = own_part(found, i);
            if (PACKED) copy_row<Codes::PANELS>(stage, own_row(i), row ? row + cache.rest : nullptr, cache.width);
            else copy_row(stage, own_row(i), row, cache.width);
        }
        found = next;
#pragma unroll
        for (int i = 0; i < 4 * PACKED; ++i) {
            codes[i].dequantize(stage, own_row(i));
            codes[i].fetch(own_part(found, i), next_cache.scales_start);
        }
        full.arrive_with_copies();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <bool LEADS>
__device__ inline void consume(Shared& shared, const Args& args, const Share& share) {
    const int head = share.first_head + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const int tiles = uniform(share.tiles);
    Gathered kv{shared.kv, shared.ring};
    HalfSums o = {};
    float factors[2];
    if constexpr (LEADS) {
        Softmax<1> softmax;
        float top[2] = {-INFINITY_F32, -INFINITY_F32};
        for (int tile = 0; tile < tiles; ++tile) {
            float s[1][BLOCK_KEYS / 8][4];
            start_dots(s[0], shared.q, 0, kv.await(tile));
            const unsigned long long dead = ~*(const unsigned long long*)shared.live[tile % 2];
            await_product(s[0]);
            if (dead) {
#pragma unroll
                for (int c = 0; c < BLOCK_KEYS / 2; ++c) {
                    if (dead >> threadIdx.x % 4 * 2 >> (c / 4 * 8 + c % 2) & 1) s[0][c / 4][c % 4] = -INFINITY_F32;
                }
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) top[half] = fmaxf(top[half], lane_max(s[0], half));
            lead_tile(o, softmax, s, args.scale, shared.handover, tile, kv, tile);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            factors[half] = share.finish(args, head + 8 * half, softmax, half, top[half] * args.scale, true);
        }
        shared.handover.give(tiles, factors);
    } else {
        for (int tile = 0; tile < tiles; ++tile) follow_tile(o, shared.handover, tile, kv, tile);
        shared.handover.take(tiles, factors);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        store_sums(share.out(args, head + 8 * half), LEADS ? 0 : HALF_CHANNELS, args.v_dim, o, half, factors[half]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_sparse(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    if (threadIdx.x == 0) shared.ring.init(128, 8), shared.handover.init();
    const Share share(args, shared.ends);
    sync_blocks();

    const int group = warp_index() / 4;
    if (group == 0) {
        shrink_registers<136>();
        gather(shared, args, share);
    } else if (group == 1) {
        grow_registers<192>();
        consume<true>(shared, args, share);
    } else {
        grow_registers<176>();
        consume<false>(shared, args, share);
    }
}
