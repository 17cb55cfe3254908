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

// What a dead entry of a list reads, so that no load is conditional.
__device__ uint4 ZERO_ROW[2 * DK / 16];

// A lane's part of a row of 512 E4M3 codes, which have an f32 scale for each 128.
struct Codes {
    static constexpr int PANELS = 8;
    uint2 codes[PANELS];
    float4 scales;

    __device__ void fetch(const char* row, int scales_start) {
        const char* from = row ? row : (const char*)ZERO_ROW;
        asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(scales.x), "=f"(scales.y), "=f"(scales.z), "=f"(scales.w) : "l"(from + scales_start) : "memory");
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(codes[panel].x), "=r"(codes[panel].y)
                         : "l"(from + threadIdx.x % 8 * 8 + 64 * panel) : "memory");
        }
    }

    __device__ void dequantize(Rows& tile, int row) const {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            const float scale = panel < 2 ? scales.x : panel < 4 ? scales.y : panel < 6 ? scales.z : scales.w;
            const auto scaled = [&](unsigned halves) { return pack(from_f16(halves) * scale, from_f16(halves >> 16) * scale); };
            const uint2 low = widen_e4m3(codes[panel].x), high = widen_e4m3(codes[panel].y);
            tile.store(row, 8 * panel + threadIdx.x % 8, {scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y)});
        }
    }

    // Four codes as pairs of f16.
    __device__ static uint2 widen_e4m3(unsigned four) {
        uint2 pairs;
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
            : "=r"(pairs.x), "=r"(pairs.y) : "r"(four));
        return pairs;
    }
};

// Lists are read two tiles ahead, and codes one.
__device__ inline void gather(Shared& shared, const Args& args, const Share& share) {
    if (share.tiles == 0) return;
    const int key = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    ListEntry entry = share.entry(args, 0, key);
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
        const int head = share.first_head + own_row(i);
        copy_panels<Rows::PANELS>(shared.q, own_row(i), 0, head < args.heads ? address(args.q, share.row, head) : nullptr, args.kv.width);
    }
    const char* found = locate_if_live(share.cache(args, 0), entry.slot()).codes;
    entry = share.entry(args, 1, key);
    Codes codes[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) codes[i].fetch(own_source(found, i), share.cache(args, 0).scales_start);

#pragma unroll 1
    for (int tile = 0; tile < share.tiles; ++tile) {
        const Packed &cache = share.cache(args, tile), &next_cache = share.cache(args, tile + 1);
        Barrier& full = shared.ring.claim(tile);
        Rows& stage = shared.kv[tile % 2];
        const unsigned live = __ballot_sync(~0u, found != nullptr);
        if (threadIdx.x % 32 == 0) shared.live[tile % 2][threadIdx.x / 32] = live;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const char* row = own_source(found, i);
            copy_panels<1>(stage, own_row(i), Codes::PANELS, row ? row + cache.rest : nullptr, cache.width);
        }
        found = locate_if_live(next_cache, entry.slot()).codes;
        entry = share.entry(args, tile + 2, key);
#pragma unroll
        for (int first = 0; first < 4; first += 2) {
            codes[first].dequantize(stage, own_row(first)), codes[first + 1].dequantize(stage, own_row(first + 1));
            if (first == 2) full.arrive_with_copies();
#pragma unroll
            for (int i = first; i < first + 2; ++i) codes[i].fetch(own_source(found, i), next_cache.scales_start);
        }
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
