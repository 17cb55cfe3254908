// Where the scales of one token and head lie.
#pragma once
#include "tensor.cuh"

struct alignas(16) ScaleRow {
    char* start;
    // TensorRT-LLM interleaves the scales of four tokens. This is the token's place among them.
    int phase;

    ScaleRow() = default;

    __device__ ScaleRow(const Descale& descale, int page, int token, int head)
        : phase(descale.is_interleaved ? token % 4 : 0) {
        start = address(descale.scales, page, token - phase, head);
    }

    __device__ char* address_of(const Descale& descale, int group) const {
        const long long* strides = descale.scales.byte_strides;
        if (!descale.is_interleaved) return start + group * strides[3];
        const int number = 4 * group + phase;
        return start + number / descale.groups * strides[1] + number % descale.groups * strides[3];
    }

    __device__ float of_channel(const Descale& descale, int channel) const {
        const char* at = address_of(descale, channel / descale.group_size);
        return descale.scales.dtype == E4M3 ? decode(*(const unsigned char*)at, E4M3_FORMAT) : *(const float*)at;
    }
};
