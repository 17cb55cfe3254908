// On SM 9.0 a launch can be set up while the one before it still runs.
#pragma once

__device__ inline void allow_next_launch() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel that the host lets overlap starts with this.
__device__ inline void await_earlier_launch() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel in the middle of a chain. The next one waits for this one's end, and so for all earlier ones.
__device__ inline void overlap_launches() {
    allow_next_launch();
    await_earlier_launch();
}
