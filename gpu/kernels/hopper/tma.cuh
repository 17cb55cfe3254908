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

// Addresses and sizes are multiples of 16.
__device__ inline void copy_bulk(void* to, const char* from, int bytes, Barrier& arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(to)),
                 "l"(from), "r"(bytes), "r"(arrival.at())
                 : "memory");
}
