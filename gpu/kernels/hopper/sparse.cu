// Attention over listed cache rows. A block takes 64 heads of one query row, and one split of its
// lists. One group of warps gathers the rows, and dequantizes them if they are PACKED.
constexpr int BLOCK_HEADS = 64;
// The group that dequantizes needs the registers with which the leader could overlap its two products.
constexpr bool OVERLAPS_PRODUCTS = !PACKED;

#include "hopper/latent_rows.cuh"
#include "sparse_share.cuh"

struct Shared {
    LatentRows rows;
    // A bit for each key of a stage.
    alignas(8) unsigned short live[2][4];
    int ends[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "the host gives too little shared memory");

// What a lane has of one part of a row's 512 E4M3 codes, which have an f32 scale for each 128.
struct Codes {
    uint2 codes[VALUE_PANELS];
    float2 scales;

    __device__ void fetch(const char* row, int part, int scales_start) {
#pragma unroll
        for (int at = 0; at < VALUE_PANELS; ++at) codes[at] = row ? __ldg((const uint2*)row + 8 * (VALUE_PANELS * part + at) + threadIdx.x % 8) : uint2{};
        scales = row ? __ldg((const float2*)(row + scales_start) + part) : float2{};
    }

    __device__ void dequantize(Rows& tile, int part, int row) const {
#pragma unroll
        for (int at = 0; at < VALUE_PANELS; ++at) {
            const float scale = at < 2 ? scales.x : scales.y;
            const auto pair = [&](unsigned two) {
                const float2 values = from_e4m3_pair(two);
                return pack(values.x * scale, values.y * scale);
            };
            const uint2 eight = codes[at];
            tile.store(row, 8 * (VALUE_PANELS * part + at) + threadIdx.x % 8,
                       {pair(eight.x), pair(eight.x >> 16), pair(eight.y), pair(eight.y >> 16)});
        }
    }
};

// Lists are read two tiles ahead, and codes one.
__device__ inline void gather(Shared& shared, const Args& args, const Share& share) {
    LatentRows& rows = shared.rows;
    const int key = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    if (share.tiles == 0) return;
    const char* query = share.first_head + key < args.heads ? address(args.q, share.row, share.first_head + key) : nullptr;
    copy_part(rows.q, LEADERS, query, args.kv.width), copy_part(rows.q, FOLLOWERS, query, args.kv.width);
    const char* found = locate_if_live(share.cache(args, 0), share.slot(args, 0, key)).codes;
    long long next_slot = share.slot(args, 1, key);
    Codes codes[2][4];
#pragma unroll
    for (int i = 0; i < 8 * PACKED; ++i) codes[i / 4][i % 4].fetch(own_source(found, i % 4), i / 4, share.cache(args, 0).scales_start);

    for (int tile = 0; tile < share.tiles; ++tile) {
        const Packed &cache = share.cache(args, tile), &next_cache = share.cache(args, tile + 1);
        const char* next = locate_if_live(next_cache, next_slot).codes;
        next_slot = share.slot(args, tile + 2, key);
        Rows& stage = rows.kv[tile % 2];
        const unsigned live = __ballot_sync(~0u, found != nullptr);
#pragma unroll
        for (int part = LEADERS; part <= FOLLOWERS; ++part) {
            Barrier& full = rows.rings[part].claim(tile);
            if (part == LEADERS && threadIdx.x % 32 == 0) shared.live[tile % 2][threadIdx.x / 32] = live;
            if (!PACKED) copy_part(stage, Part(part), found, cache.width);
#pragma unroll
            for (int i = 0; i < 4 * PACKED && part == LEADERS; ++i) {
                const char* row = own_source(found, i);
                copy_panels<1>(stage, own_row(i), LAST_PANEL, row ? row + cache.rest : nullptr, cache.width);
            }
#pragma unroll
            for (int i = 0; i < 4 * PACKED; ++i) {
                codes[part][i].dequantize(stage, part, own_row(i));
                codes[part][i].fetch(own_source(next, i), part, next_cache.scales_start);
            }
            full.arrive_with_copies();
        }
        found = next;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <bool LEADS>
__device__ inline void consume(Shared& shared, const Args& args, const Share& share) {
    const int head = share.first_head + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const int tiles = uniform(share.tiles);
    HalfSums o = {};
    float factors[2];
    if constexpr (LEADS) {
        Softmax<1> softmax;
        float top[2] = {-INFINITY_F32, -INFINITY_F32};
        lead(o, softmax, shared.rows, tiles, args.scale, [&](float (&s)[1][BLOCK_KEYS / 8][4], int tile) {
            const unsigned long long dead = ~*(const unsigned long long*)shared.live[tile % 2];
            if (dead) {
#pragma unroll
                for (int c = 0; c < BLOCK_KEYS / 2; ++c) {
                    if (dead >> threadIdx.x % 4 * 2 >> (c / 4 * 8 + c % 2) & 1) s[0][c / 4][c % 4] = -INFINITY_F32;
                }
            }
#pragma unroll
            for (int half = 0; half < 2; ++half) top[half] = fmaxf(top[half], lane_max(s[0], half));
        });
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            factors[half] = share.finish(args, head + 8 * half, softmax, half, top[half] * args.scale, true);
        }
        shared.rows.handover.give(tiles, factors);
    } else {
        follow(o, factors, shared.rows, tiles);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        store_sums(share.out(args, head + 8 * half), LEADS ? 0 : HALF_CHANNELS, args.v_dim, o, half, factors[half]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_sparse(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    Shared& shared = *(Shared*)shared_bytes;
    if (threadIdx.x == 0) shared.rows.init();
    const Share share(args, shared.ends);
    sync_blocks();

    const int group = warp_index() / 4;
    if (group == 0) {
        shrink_registers<PACKED ? 136 : 88>();
        gather(shared, args, share);
    } else if (group == 1) {
        grow_registers<PACKED ? 192 : 224>();
        consume<true>(shared, args, share);
    } else {
        grow_registers<PACKED ? 176 : 192>();
        consume<false>(shared, args, share);
    }
}
