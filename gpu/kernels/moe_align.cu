// A block lists the slots of one expert, in ascending order. One more block fills the unused room.
#include "overlap.cuh"
#include "reduce.cuh"
#include "tensor.cuh"

// The loads that a thread starts before it uses the first.
constexpr int BATCH = 8;

// Calls visit(slot, id) on each slot of this warp's stretch, 32 at a time. A slot past the end has the id -1.
template <typename Visit>
__device__ inline void for_own_slots(const Args& args, Visit visit) {
    const Tensor& ids = args.topk_ids;
    const int stretch = (args.slots + blockDim.x - 1) / blockDim.x * 32, start = threadIdx.x / 32 * stretch;
    const int end = min(start + stretch, args.slots);
    const bool is_flat = ids.byte_strides[0] == args.top_k * ids.byte_strides[1];
    for (int first = start; first < end; first += 32 * BATCH) {
        const auto slot_of = [&](int at) { return first + 32 * at + int(threadIdx.x % 32); };
        long long found[BATCH];
        if (is_flat && ids.dtype == I32) {
#pragma unroll
            for (int at = 0; at < BATCH; ++at) found[at] = *(const int*)address(ids, 0, min(slot_of(at), end - 1));
        } else {
#pragma unroll
            for (int at = 0; at < BATCH; ++at) found[at] = slot_of(at) < end ? load_index(ids, slot_of(at) / args.top_k, slot_of(at) % args.top_k) : -1;
        }
#pragma unroll
        for (int at = 0; at < BATCH; ++at) visit(slot_of(at), slot_of(at) < end ? found[at] : -1);
    }
}

extern "C" __global__ __launch_bounds__(1024, 2) void moe_align(const __grid_constant__ Args args) {
    extern __shared__ int counts[];
    __shared__ int start, of_warp[32];
    allow_next_launch();
    const int expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32, size = args.block_size;
    const auto local = [&](int id) {
        return args.expert_map.data ? int(load_index(args.expert_map, id)) : id;
    };
    const auto padded = [&](int id) { return local(id) < 0 ? 0 : (counts[id] + size - 1) / size * size; };

    for (int id = threadIdx.x; id < args.experts; id += blockDim.x) counts[id] = 0;
    if (threadIdx.x == 0) start = 0;
    __syncthreads();
    int own = 0;
    for_own_slots(args, [&](int, long long id) {
        if (id >= 0 && id < args.experts) atomicAdd(&counts[id], 1);
        own += id == expert;
    });
    own = __reduce_add_sync(~0u, own);
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();
    int before = 0;
    for (int id = threadIdx.x; id < expert; id += blockDim.x) before += padded(id);
    before = __reduce_add_sync(~0u, before);
    if (lane == 0) atomicAdd(&start, before);
    __syncthreads();

    const bool is_tail = expert == args.experts;
    const int end = is_tail ? args.room : start + padded(expert), owner = is_tail ? -1 : local(expert);
    if (is_tail && threadIdx.x == 0 && args.num_padded.data) store_index(start, args.num_padded, 0);
    for (int block = start / size + threadIdx.x; block * size < end; block += blockDim.x)
        store_index(owner, args.expert_ids, block);
    const int live_end = owner < 0 ? start : start + counts[expert];
    for (int place = live_end + threadIdx.x; place < end; place += blockDim.x)
        store_index(args.slots, args.sorted_ids, place);

    if (owner >= 0 && own > 0) {
        int place = start + __reduce_add_sync(~0u, lane < warp ? of_warp[lane] : 0);
        for_own_slots(args, [&](int slot, long long id) {
            const unsigned are_own = __ballot_sync(~0u, id == expert);
            if (id == expert) store_index(slot, args.sorted_ids, place + __popc(are_own & ((1u << lane) - 1)));
            place += __popc(are_own);
        });
    }
    // It needs nothing from the launch before it, but the launch after it does.
    await_earlier_launch();
}
