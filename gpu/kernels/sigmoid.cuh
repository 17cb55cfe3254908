// A quick sigmoid, for kernels that must keep up with memory.
#pragma once

// The plain intrinsics spend several instructions on subnormal numbers, which make no difference beside 1.
__device__ inline float sigmoid(float z) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -1.44269504f));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + power));
    return result;
}
