// Copies by the tensor memory accelerator. Each counts its bytes off a barrier.
#pragma once
#include "hopper/ring.cuh"

// The driver's description of a tensor of four axes, and of the box that one copy takes from it.
struct alignas(64) TensorMap {
    char opaque[128];
};

// Coordinates are innermost first, and what lies outside the tensor arrives as zeros. The box lands
// in each of the first BLOCKS blocks of the cluster.
template <int BLOCKS = 1>
__device__ inline void copy_box(unsigned to, const TensorMap& map, Barrier& arrival, int i, int j, int k = 0,
                                int l = 0) {
#define COPY_BOX "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(to), "l"(&map), "r"(i), "r"(j), "r"(k), "r"(l), "r"(arrival.at())
    if (BLOCKS == 1) {
        asm volatile(COPY_BOX " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::OPERANDS : "memory");
    } else {
        asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::OPERANDS,
                     "h"((unsigned short)((1 << BLOCKS) - 1))
                     : "memory");
    }
#undef COPY_BOX
#undef OPERANDS
}

// Starts a copy out of shared memory. What would land outside the tensor is left out.
__device__ inline void store_box(unsigned from, const TensorMap& map, int i, int j) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, 0, 0}], [%3];" ::"l"(&map),
                 "r"(i), "r"(j), "r"(from)
                 : "memory");
}

__device__ inline void commit_stored_boxes() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores no longer need their shared memory.
__device__ inline void await_stored_boxes() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Addresses and sizes are multiples of 16.
__device__ inline void copy_bulk(void* to, const char* from, int bytes, Barrier& arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes), "r"(arrival.at())
                 : "memory");
}
