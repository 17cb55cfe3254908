// Conversions between f32 and the small formats. They are integer arithmetic, because FP8
// instructions start at SM 8.9. `Format` and the named constants come from the host's table.
#pragma once

#define INFINITY_F32 __int_as_float(0x7F800000)
#define NAN_F32 __int_as_float(0x7FC00000)

__device__ inline unsigned sign_bit(const Format& format) {
    return 1u << (format.exponent_bits + format.fraction_bits);
}

__device__ inline float decode(unsigned code, const Format& format) {
    if (format.specials == POWERS_OF_TWO) {
        return code == 0xFF ? NAN_F32 : __uint_as_float(code == 0 ? 1u << 22 : code << 23);
    }
    const unsigned magnitude = code & (sign_bit(format) - 1);
    // Aligned with an f32's fields, the code is its value times a power of two, subnormals included.
    float value = __uint_as_float(magnitude << (23 - format.fraction_bits)) *
                  __uint_as_float((254 - format.bias) << 23);
    if (magnitude > format.largest_code) {
        const bool infinite = format.specials == IEEE && magnitude == format.largest_code + 1;
        value = infinite ? INFINITY_F32 : NAN_F32;
    }
    if (format.specials == UNSIGNED_ZERO && code == sign_bit(format)) return NAN_F32;
    return code & sign_bit(format) ? -value : value;
}

// Nearest, ties to even.
__device__ inline unsigned encode(float x, const Format& format) {
    const unsigned bits = __float_as_uint(x) & 0x7FFFFFFF;
    if (x != x) return format.nan_code;
    if (format.specials == POWERS_OF_TWO) {
        if (x <= 0.0f) return format.nan_code;
        return bits < 1u << 23 ? bits >= 3u << 21 : min((bits + (1u << 22)) >> 23, 0xFFu);
    }
    const int exponent = max(int(bits >> 23), 1) - 127 + format.bias;
    const unsigned significand = (bits & 0x7FFFFF) | (bits >> 23 ? 1u << 23 : 0);
    const int dropped = min(23 - format.fraction_bits + max(1 - exponent, 0), 30);
    const unsigned to_even = (1u << (dropped - 1)) - 1 + (significand >> dropped & 1);
    const unsigned magnitude =
        ((significand + to_even) >> dropped) + (max(exponent - 1, 0) << format.fraction_bits);

    const unsigned sign = __float_as_uint(x) >> 31 ? sign_bit(format) : 0;
    if (format.specials == UNSIGNED_ZERO) {
        if (magnitude > format.largest_code) return format.nan_code;
        return magnitude == 0 ? 0 : sign | magnitude;
    }
    return sign | min(magnitude, format.largest_code + (format.specials != FINITE));
}

// Clamps to the finite range; NaN stays NaN.
__device__ inline float saturate(float x, const Format& format) {
    const float largest = decode(format.largest_code, format);
    const float least = format.specials == POWERS_OF_TWO ? decode(0, format) : -largest;
    return x > largest ? largest : x < least ? least : x;
}

__device__ inline float from_bf16(unsigned short code) { return __uint_as_float(unsigned(code) << 16); }

__device__ inline float from_f16(unsigned short code) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
    return x;
}

// Two values rounded into one word, the first in the low half.
__device__ inline unsigned pack_bf16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline unsigned pack_f16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float round_bf16(float x) { return from_bf16(pack_bf16(x, 0.0f)); }

// The two E4M3 codes in the low half of `codes`.
__device__ inline float2 from_e4m3_pair(unsigned codes) {
#if __CUDA_ARCH__ >= 890
    unsigned pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)codes));
    return {from_f16(pair), from_f16(pair >> 16)};
#else
    return {decode(codes & 0xFF, E4M3_FORMAT), decode(codes >> 8 & 0xFF, E4M3_FORMAT)};
#endif
}

// Two values as saturated E4M3 codes, the first in the lowest byte.
__device__ inline unsigned e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode(saturate(low, E4M3_FORMAT), E4M3_FORMAT) | encode(saturate(high, E4M3_FORMAT), E4M3_FORMAT) << 8;
#endif
}

// The least power of two that is not below a positive, normal `x`.
__device__ inline float power_of_two_from(float x) {
    return __uint_as_float((__float_as_uint(x) + 0x7FFFFF) & 0xFF800000);
}
