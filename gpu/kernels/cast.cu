// Converts between f32 and a small format. A thread takes one element.
#include "tensor.cuh"

extern "C" __global__ void cast(const __grid_constant__ Args args) {
    const long long at = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= args.count) return;
    char* code = address(args.codes, at);
    const bool wide = args.codes.dtype == U16;
    if (args.decodes) {
        store(decode(wide ? *(unsigned short*)code : *(unsigned char*)code, args.format), args.values, at);
        return;
    }
    const float x = load(args.values, at);
    const unsigned bits = encode(args.saturates ? saturate(x, args.format) : x, args.format);
    if (wide) *(unsigned short*)code = bits;
    else *code = bits;
}
