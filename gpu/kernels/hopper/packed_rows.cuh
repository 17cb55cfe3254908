// The pipeline of `sparse.cu` for packed rows, which the gathering warps dequantize.
//
// Those warps limit the speed here, and are quickest when they fill a stage in one go. So this pipeline
// has neither the parts nor the late follower of `latent_rows.cuh`.
#pragma once
#include "hopper/latent_rows.cuh"
#include "sparse_share.cuh"

constexpr int GATHERER_REGISTERS = 136, LEADER_REGISTERS = 192, FOLLOWER_REGISTERS = 176;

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

    __device__ void init() { ring.init(128, 8), handover.init(); }
};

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
    for (int i = 0; i < 4; ++i) codes[i].fetch(own_source(found, i), share.cache(args, 0).scales_start);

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
            const char* row = own_source(found, i);
            copy_row<Codes::PANELS>(stage, own_row(i), row ? row + cache.rest : nullptr, cache.width);
        }
        found = next;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            codes[i].dequantize(stage, own_row(i));
            codes[i].fetch(own_source(found, i), next_cache.scales_start);
        }
        full.arrive_with_copies();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// `mask(s, live)` hides the keys whose bits are not set.
template <typename Mask>
__device__ inline void lead(HalfSums& o, Softmax<1>& softmax, Shared& shared, int tiles, float scale, Mask mask) {
    Gathered kv{shared.kv, shared.ring};
    for (int tile = 0; tile < tiles; ++tile) {
        float s[1][BLOCK_KEYS / 8][4];
        start_dots(s[0], shared.q, 0, kv.await(tile));
        const unsigned long long live = *(const unsigned long long*)shared.live[tile % 2];
        await_product(s[0]);
        mask(s, live);
        lead_tile(o, softmax, s, scale, shared.handover, tile, kv, tile);
    }
}

__device__ inline void follow(HalfSums& o, float (&factors)[2], Shared& shared, int tiles) {
    Gathered kv{shared.kv, shared.ring};
    for (int tile = 0; tile < tiles; ++tile) follow_tile(o, shared.handover, tile, kv, tile);
    shared.handover.take(tiles, factors);
}

__device__ inline Handover& handover_of(Shared& shared) { return shared.handover; }
