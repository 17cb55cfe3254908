// Attention of 64 rows of Q over gathered cache rows, each of which is a key and, in its first 512 channels, a value.
//
// The two groups of `wide_heads.cuh` do the arithmetic. The follower's product runs a tile late, so that the tensor
// cores have work during the leader's softmax. Each group's part of a stage is therefore filled and freed on its own.
#pragma once
constexpr int DK = 576, BLOCK_KEYS = 64, THREADS = 384;

#include "hopper/roles.cuh"
#include "hopper/wide_heads.cuh"

typedef SwizzledTile<64, 2 * DK> Rows;

// The leader's part has the first four panels and the last, and the follower's the other four.
enum Part { LEADERS, FOLLOWERS };
constexpr int VALUE_PANELS = HALF_CHANNELS / 64, LAST_PANEL = Rows::PANELS - 1;

struct LatentRows {
    Rows q, kv[2];
    Handover handover;
    Ring<2> rings[2];

    __device__ void init() { rings[LEADERS].init(128, 4), rings[FOLLOWERS].init(128, 4), handover.init(); }
};

// One part of the stages, as a stream of tiles.
struct PartStream {
    LatentRows& rows;
    Part part;

    __device__ const Rows& await(unsigned tile) {
        rows.rings[part].await(tile);
        publish_to_async();
        return rows.kv[tile % 2];
    }

    __device__ void release(unsigned tile) { rows.rings[part].release(tile); }
};

// A warp that gathers has 16 rows of a tile. Eight lanes share a row, so a lane has a part of four.
__device__ inline int own_row(int i) { return threadIdx.x / 32 * 16 + 4 * i + threadIdx.x % 32 / 8; }

// `found` is where row lane % 16 of the warp lies.
__device__ inline const char* own_source(const char* found, int i) {
    return (const char*)__shfl_sync(~0u, (unsigned long long)found, own_row(i) % 16);
}

// Starts the copy of PANELS panels of a row, from panel `first` on, which lies at `from`. A null row becomes zeros.
template <int PANELS>
__device__ inline void copy_panels(Rows& tile, int row, int first, const char* from, int width) {
#pragma unroll
    for (int at = 0; at < PANELS; ++at) {
        const int piece = 8 * at + threadIdx.x % 8;
        copy_async(tile.piece(row, 8 * first + piece), from + 16 * piece, from && 8 * (8 * first + piece) < width);
    }
}

// Starts the copy of one part of the warp's 16-bit rows.
__device__ inline void copy_part(Rows& tile, Part part, const char* found, int width) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        const char* from = own_source(found, i);
        const auto from_panel = [&](int panel) { return from ? from + 128 * panel : nullptr; };
        copy_panels<VALUE_PANELS>(tile, own_row(i), VALUE_PANELS * part, from_panel(VALUE_PANELS * part), width);
        if (part == LEADERS) copy_panels<1>(tile, own_row(i), LAST_PANEL, from_panel(LAST_PANEL), width);
    }
}

// Forms the weights `p` of a tile. Unless it is the first, the product of the tile before runs ahead of its own.
template <bool IS_FIRST, typename Mask>
__device__ inline void weigh_tile(HalfSums& o, Weights& p, Softmax<1>& softmax, LatentRows& rows, int tile, float scale, Mask mask) {
    constexpr int STEPS = 4 * VALUE_PANELS;
    PartStream own{rows, LEADERS}, other{rows, FOLLOWERS};
    float s[1][BLOCK_KEYS / 8][4];
    if (!IS_FIRST) start_values(o, p, rows.kv[(tile - 1) % 2u]);
    // The offset is 0. Without it the compiler would keep a register for each of Q's 36 descriptors.
    const auto q_at = advance(describe(rows.q, 0), tile >> 30 << 4), k_at = describe(own.await(tile), 0);
    const auto multiply = [&](int step) {
        wgmma(s[0], advance(q_at, step_offset<64>(step)), advance(k_at, step_offset<64>(step)), step);
    };
    start_product<STEPS + 4>([&](int at) { multiply(at < STEPS ? at : at + STEPS); });
    if (!IS_FIRST) await_product<1>(o), own.release(tile - 1);
    other.await(tile);
    start_product<STEPS>([&](int at) { multiply(STEPS + at); });
    if (!IS_FIRST) rows.handover.announce();
    await_product(s[0]);
    mask(s, tile);
    const Shrink shrink = weigh(softmax, s, scale * LOG2_E);
    round_weights(p, s[0]);
    rows.handover.put(tile, shrink.factors, &p);
    shrink.apply(o);
}

// `mask(s, tile)` hides keys among the products.
template <typename Mask>
__device__ inline void lead(HalfSums& o, Softmax<1>& softmax, LatentRows& rows, int tiles, float scale, Mask mask) {
    if (tiles == 0) return;
    Weights p;
    weigh_tile<true>(o, p, softmax, rows, 0, scale, mask);
    for (int tile = 1; tile < tiles; ++tile) weigh_tile<false>(o, p, softmax, rows, tile, scale, mask);
    rows.handover.announce();
    start_values(o, p, rows.kv[(tiles - 1) % 2u]);
    await_product(o);
}

// `factors` are those that the leader gives at its end.
__device__ inline void follow(HalfSums& o, float (&factors)[2], LatentRows& rows, int tiles) {
    PartStream own{rows, FOLLOWERS};
    for (int tile = 0; tile < tiles; ++tile) follow_tile(o, rows.handover, tile, own, tile);
    rows.handover.take(tiles, factors);
}
