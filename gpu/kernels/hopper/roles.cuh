// Warp specialisation, clusters and the persistent grid.
#pragma once

// Tells the compiler that all lanes hold the same value, so it can use the uniform registers.
__device__ inline int uniform(int x) { return __shfl_sync(~0u, x, 0); }

__device__ inline int warp_index() { return uniform(threadIdx.x / 32); }

// The block's dynamic shared memory. The shuffle keeps the compiler from working out its address again in inner loops.
template <typename Shared>
__device__ inline Shared& shared_storage() {
    extern __shared__ __align__(1024) char shared_bytes[];
    return *(Shared*)__cvta_shared_to_generic(unsigned(uniform(__cvta_generic_to_shared(shared_bytes))));
}

// All four warps of a group take part.
template <int COUNT>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Needed after the barriers are set up, and in a cluster again before a block's memory goes away.
template <int BLOCKS = 1>
__device__ inline void sync_blocks() {
    if (BLOCKS == 1) return __syncthreads();
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Deals tasks to the clusters forwards, then backwards, which evens out costs that rise or fall.
template <int BLOCKS = 1, typename Visit>
__device__ inline void for_own_tasks(int tasks, Visit visit) {
    const int clusters = gridDim.x / BLOCKS;
    for (int first = 0, place = blockIdx.x / BLOCKS; first + place < tasks; first += clusters) {
        visit(first + place);
        place = clusters - 1 - place;
    }
}
