// Copies into shared memory, and loads of tensor-core fragments from it.
#pragma once

__device__ inline unsigned shared_address(const void* pointer) {
    return unsigned(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 bytes. If they do not exist, nothing is read and zeros arrive.
__device__ inline void copy_async(unsigned to, const char* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for every copy of the block. It is also the barrier that frees the other tile.
__device__ inline void await_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

__device__ inline void load_fragments(unsigned (&f)[4], unsigned address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
                 : "r"(address)
                 : "memory");
}

// The warp's 8 x 8 fragment of 16-bit numbers, transposed.
__device__ inline unsigned transposed_fragment(unsigned pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// The L2 policy for data that is read only once. Such data then pushes nothing else out of the cache.
__device__ inline unsigned long long evict_first() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}
