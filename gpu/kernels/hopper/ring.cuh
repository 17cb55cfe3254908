// Barriers in shared memory, and the ring of stages that producers and consumers pass round.
#pragma once
#include "shared_memory.cuh"

struct Barrier {
    unsigned long long state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at()), "r"(arrivals) : "memory");
    }

    __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at()) : "memory"); }

    // One arrival for the whole warp. `racecheck` does not follow its other lanes, so this serves only
    // where they have left the memory to the tensor cores.
    __device__ void arrive_as_warp() {
        __syncwarp();
        if (threadIdx.x % 32 == 0) arrive();
    }

    // The same, in the other block of a cluster of two.
    __device__ void arrive_at_twin() {
        __syncwarp();
        if (threadIdx.x % 32 != 0) return;
        asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                     "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(at()), "r"(blockIdx.x % 2 ^ 1)
                     : "memory");
    }

    // Arrives, and keeps the phase open until bulk copies have brought so many bytes.
    __device__ void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at()), "r"(bytes) : "memory");
    }

    // Arrives, and keeps the phase open until each `copy_async` of this thread has landed.
    __device__ void arrive_with_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(at()) : "memory");
        arrive();
    }

    __device__ void wait(unsigned parity) {
        asm volatile("{ .reg .pred over; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
                     "@!over bra AGAIN; }" ::"r"(at()), "r"(parity)
                     : "memory");
    }

    __device__ unsigned at() const { return shared_address(this); }
};

enum class Readers { THREADS, TENSOR_CORES };

// Both sides count their turns from 0, and turn t uses stage t % STAGES. Where the blocks of a
// cluster write into each other's stages, a stage is free once all of their consumers release it.
template <int STAGES, int BLOCKS = 1, Readers READERS = Readers::THREADS>
struct Ring {
    static_assert(BLOCKS <= 2, "a block has at most a twin");
    static constexpr bool BY_THREADS = READERS == Readers::THREADS;

    Barrier full[STAGES], empty[STAGES];

    __device__ void init(int producer_arrivals, int consumer_warps) {
        for (int stage = 0; stage < STAGES; ++stage) {
            full[stage].init(producer_arrivals);
            empty[stage].init(consumer_warps * ((BY_THREADS ? 32 : 1) + BLOCKS - 1));
        }
    }

    // Waits until the stage is free, and returns the barrier that announces its new content.
    __device__ Barrier& claim(unsigned turn) {
        empty[turn % STAGES].wait(turn / STAGES % 2 ^ 1);
        return full[turn % STAGES];
    }

    __device__ void await(unsigned turn) { full[turn % STAGES].wait(turn / STAGES % 2); }

    __device__ void release(unsigned turn) {
        Barrier& barrier = empty[turn % STAGES];
        BY_THREADS ? barrier.arrive() : barrier.arrive_as_warp();
        if (BLOCKS > 1) barrier.arrive_at_twin();
    }
};
