// The pipeline of `sparse.cu` for 16-bit rows, which are copied as they are.
#pragma once
#include "hopper/latent_rows.cuh"
#include "sparse_share.cuh"

constexpr int GATHERER_REGISTERS = 88, LEADER_REGISTERS = 224, FOLLOWER_REGISTERS = 192;

struct Shared {
    LatentRows rows;
    // A bit for each key of a stage.
    alignas(8) unsigned short live[2][4];
    int ends[2];

    __device__ void init() { rows.init(); }
};

// Lists are read two tiles ahead.
__device__ inline void gather(Shared& shared, const Args& args, const Share& share) {
    LatentRows& rows = shared.rows;
    const int key = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    if (share.tiles == 0) return;
    const char* query = share.first_head + key < args.heads ? address(args.q, share.row, share.first_head + key) : nullptr;
    copy_part(rows.q, LEADERS, query, args.kv.width), copy_part(rows.q, FOLLOWERS, query, args.kv.width);
    const char* found = locate_if_live(share.cache(args, 0), share.entry(args, 0, key).slot()).codes;
    ListEntry entry = share.entry(args, 1, key);

    for (int tile = 0; tile < share.tiles; ++tile) {
        const Packed &cache = share.cache(args, tile), &next_cache = share.cache(args, tile + 1);
        const char* next = locate_if_live(next_cache, entry.slot()).codes;
        entry = share.entry(args, tile + 2, key);
        Rows& stage = rows.kv[tile % 2];
        const unsigned live = __ballot_sync(~0u, found != nullptr);
#pragma unroll
        for (int part = LEADERS; part <= FOLLOWERS; ++part) {
            Barrier& full = rows.rings[part].claim(tile);
            if (part == LEADERS && threadIdx.x % 32 == 0) shared.live[tile % 2][threadIdx.x / 32] = live;
            copy_part(stage, Part(part), found, cache.width);
            full.arrive_with_copies();
        }
        found = next;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// `mask(s, live)` hides the keys whose bits are not set.
template <typename Mask>
__device__ inline void lead(HalfSums& o, Softmax<1>& softmax, Shared& shared, int tiles, float scale, Mask mask) {
    lead(o, softmax, shared.rows, tiles, scale, [&](float (&s)[1][BLOCK_KEYS / 8][4], int tile) {
        mask(s, *(const unsigned long long*)shared.live[tile % 2]);
    });
}

__device__ inline void follow(HalfSums& o, float (&factors)[2], Shared& shared, int tiles) { follow(o, factors, shared.rows, tiles); }

__device__ inline Handover& handover_of(Shared& shared) { return shared.rows.handover; }
