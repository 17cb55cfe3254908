// A block takes one token and head. The row waits in shared memory for its mean square.
#include "row_writer.cuh"
#include "sigmoid.cuh"

__device__ void apply_gate(const Args& args, int token, int head, int channel, float (&h)[8]) {
    const Eight gate = load_eight(args.gate, token, head, channel, args.width);
#pragma unroll
    for (int at = 0; at < 8; ++at) h[at] *= sigmoid(gate[at]) * (args.gate_is_silu ? gate[at] : 1.0f);
}

extern "C" __global__ void __launch_bounds__(512) rms_norm(const __grid_constant__ Args args) {
    const int token = blockIdx.x / args.heads, head = blockIdx.x % args.heads;
    const int width = args.width, turn = 8 * blockDim.x;
    const KeptRow kept(width);

    float squares = 0.0f;
    for (int first = 8 * threadIdx.x; first < width; first += BATCH * turn) {
        Eight x[BATCH], residual[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const int channel = first + b * turn;
            if (channel < width) x[b] = load_eight(args.x, token, head, channel, width);
            if (channel < width && args.residual.data) residual[b] = load_eight(args.residual, token, head, channel, width);
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
            const int channel = first + b * turn;
            if (channel >= width) break;
            float h[8];
#pragma unroll
            for (int at = 0; at < 8; ++at) h[at] = x[b][at];
            if (args.residual.data) {
#pragma unroll
                for (int at = 0; at < 8; ++at) h[at] += residual[b][at];
                store_eight(h, args.new_residual, token, head, channel, width);
            }
            if (args.gate.data && args.gate_is_before) apply_gate(args, token, head, channel, h);
#pragma unroll
            for (int at = 0; at < 8; ++at) squares += h[at] * h[at];
            kept.put(channel, h);
        }
    }
    const float factor = rsqrtf(block_sum(squares) / width + args.eps);

    RowWriter writer(args.ending, token, head, width);
#pragma unroll 2
    for (int channel = 8 * threadIdx.x; channel < width; channel += turn) {
        float y[8];
        kept.get(channel, y);
#pragma unroll
        for (int at = 0; at < 8; ++at) y[at] *= factor;
        if (args.weight.data) {
            const Eight weight = load_eight(args.weight, 0, head, channel, width);
#pragma unroll
            for (int at = 0; at < 8; ++at) y[at] *= args.weight_offset + weight[at];
        }
        if (args.gate.data && !args.gate_is_before) apply_gate(args, token, head, channel, y);
        writer.put(channel, y);
    }
    writer.finish();
}
