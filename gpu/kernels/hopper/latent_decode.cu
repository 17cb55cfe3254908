// Split-KV decode for multi-head latent attention, whose V is the start of its K. A block takes 64 rows.
constexpr int BLOCK_ROWS = 64;
// Shared memory has room for only two tiles, so later ones are asked into the L2 cache.
constexpr int TILES_AHEAD = 1;

#include "hopper/latent_rows.cuh"
#include "overlap.cuh"
#include "work.cuh"

static_assert(sizeof(LatentRows) <= SHARED_BYTES, "the host gives too little shared memory");

__device__ inline void gather(LatentRows& rows, const Args& args, const Work& work, KeyRange range, int first_key, int tiles) {
    if (tiles == 0) return;
    const int own = threadIdx.x / 32 * 16 + threadIdx.x % 16;
    const auto locate = [&](int tile) {
        const Slot slot(args, work, range, first_key + tile * BLOCK_KEYS + own);
        return address(args.k, slot.page, slot.token, work.kv_head);
    };
    const char* query = address(args.q, work.queries.start + work.query(args, own), work.head(args, own));
    copy_part(rows.q, LEADERS, query, args.head_size), copy_part(rows.q, FOLLOWERS, query, args.head_size);

    for (int tile = 0; tile < tiles; ++tile) {
        // The lower half of a warp finds this tile's rows, and the upper half those to ask for.
        const bool looks_ahead = threadIdx.x % 32 >= 16;
        const char* found = locate(looks_ahead ? tile + TILES_AHEAD : tile);
        if (looks_ahead && tile + TILES_AHEAD < tiles) {
            asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(found), "r"(2 * args.head_size) : "memory");
        }
#pragma unroll
        for (int part = LEADERS; part <= FOLLOWERS; ++part) {
            Barrier& full = rows.rings[part].claim(tile);
            copy_part(rows.kv[tile % 2], Part(part), found, args.head_size);
            full.arrive_with_copies();
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) hopper_latent_decode(const __grid_constant__ Args args) {
    extern __shared__ __align__(1024) char shared_bytes[];
    LatentRows& rows = *(LatentRows*)shared_bytes;
    const Work work(args, blockIdx.x);
    if (work.is_idle(args)) return;
    if (threadIdx.x == 0) rows.init();
    sync_blocks();
    allow_next_launch();

    const KeyRange of_first = work.keys_of(args, 0), of_last = work.keys_of(args, BLOCK_ROWS - 1);
    const KeyRange range = {of_first.start, of_last.end}, share = work.share_of(args, range, BLOCK_KEYS);
    const int tiles = uniform((share.end - share.start) / BLOCK_KEYS), group = warp_index() / 4;
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    float factors[2];
    if (group == 0) {
        shrink_registers<72>();
        gather(rows, args, work, range, share.start, tiles);
    } else if (group == 1) {
        grow_registers<232>();
        HalfSums o = {};
        Softmax<1> softmax;
        const KeyRange visible[2] = {work.keys_of(args, row), work.keys_of(args, row + 8)};
        lead(o, softmax, rows, tiles, args.scale, [&](float (&s)[1][BLOCK_KEYS / 8][4], int tile) {
            const int first = share.start + tile * BLOCK_KEYS;
            if (first >= of_last.start && first + BLOCK_KEYS <= of_first.end) return;
#pragma unroll
            for (int at = 0; at < BLOCK_KEYS / 2; ++at) {
                const int key = first + at / 4 * 8 + threadIdx.x % 4 * 2 + at % 2;
                if (key < visible[at / 2 % 2].start || key >= visible[at / 2 % 2].end) s[0][at / 4][at % 4] = -INFINITY_F32;
            }
        });
#pragma unroll
        for (int half = 0; half < 2; ++half) factors[half] = finish_row(args, work, softmax, 0, half, row + 8 * half, true);
        rows.handover.give(tiles, factors);
#pragma unroll
        for (int half = 0; half < 2; ++half) store_half(args, work, o, half, row + 8 * half, 0, factors[half]);
    } else {
        grow_registers<200>();
        HalfSums o = {};
        follow(o, factors, rows, tiles);
#pragma unroll
        for (int half = 0; half < 2; ++half) store_half(args, work, o, half, row + 8 * half, HALF_CHANNELS, factors[half]);
    }
}
