// A block lists the slots of one expert, in ascending order. One more block fills the unused room.
#include "reduce.cuh"
#include "tensor.cuh"

constexpr int THREADS = 256;

extern "C" __global__ __launch_bounds__(THREADS) void moe_align(const Args args) {
    extern __shared__ int counts[];
    __shared__ int start, of_warp[THREADS / 32];
    const int expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, size = args.block_size;
    const auto id_of = [&](int slot) {
        return load_index(args.topk_ids, slot / args.top_k, slot % args.top_k);
    };
    const auto local = [&](int id) {
        return args.expert_map.data ? int(load_index(args.expert_map, id)) : id;
    };
    const auto padded = [&](int id) { return local(id) < 0 ? 0 : (counts[id] + size - 1) / size * size; };

    for (int id = threadIdx.x; id < args.experts; id += THREADS) counts[id] = 0;
    if (threadIdx.x == 0) start = 0;
    __syncthreads();
    for (int slot = threadIdx.x; slot < args.slots; slot += THREADS) {
        const long long id = id_of(slot);
        if (id >= 0 && id < args.experts) atomicAdd(&counts[id], 1);
    }
    __syncthreads();
    int before = 0;
    for (int id = threadIdx.x; id < expert; id += THREADS) before += padded(id);
    before = __reduce_add_sync(~0u, before);
    if (lane == 0) atomicAdd(&start, before);
    __syncthreads();

    const bool is_tail = expert == args.experts;
    const int end = is_tail ? args.room : start + padded(expert), owner = is_tail ? -1 : local(expert);
    if (is_tail && threadIdx.x == 0 && args.num_padded.data) store_index(start, args.num_padded, 0);
    for (int block = start / size + threadIdx.x; block * size < end; block += THREADS)
        store_index(owner, args.expert_ids, block);
    const int live_end = owner < 0 ? start : start + counts[expert];
    for (int place = live_end + threadIdx.x; place < end; place += THREADS)
        store_index(args.slots, args.sorted_ids, place);

    for (int first = 0, place = start; place < live_end; first += THREADS) {
        const int slot = first + threadIdx.x;
        const bool is_own = slot < args.slots && id_of(slot) == expert;
        const unsigned own = __ballot_sync(~0u, is_own);
        if (lane == 0) of_warp[warp] = __popc(own);
        __syncthreads();
        int rank = __popc(own & ((1u << lane) - 1)), found = 0;
        for (int other = 0; other < THREADS / 32; ++other) {
            rank += other < warp ? of_warp[other] : 0;
            found += of_warp[other];
        }
        if (is_own) store_index(slot, args.sorted_ids, place + rank);
        place += found;
        __syncthreads();
    }
}
