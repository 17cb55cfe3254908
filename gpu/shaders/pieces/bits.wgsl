// The bits of an f32. WGSL may flush subnormals and need not keep infinities or NaN, so whatever
// can be one of these stays an integer.

alias Bits = u32;

const SIGN = 0x80000000u;
const INFINITY = 0x7F800000u;
const MINUS_INFINITY = 0xFF800000u;
const NAN = 0x7FC00000u;
const ONE = 0x3F800000u;
const LEAST_NORMAL = 0x00800000u;

fn bits(x: f32) -> Bits {
    return bitcast<u32>(x);
}

fn number(x: Bits) -> f32 {
    return bitcast<f32>(x);
}

fn magnitude(x: Bits) -> Bits {
    return x & ~SIGN;
}

fn is_nan(x: Bits) -> bool {
    return magnitude(x) > INFINITY;
}

fn is_finite(x: Bits) -> bool {
    return magnitude(x) < INFINITY;
}

// An integer in the order of the values, with both zeros equal. No number has rank 0.
fn rank(x: Bits) -> u32 {
    return select(SIGN + magnitude(x), SIGN - magnitude(x), x >= SIGN);
}

fn of_rank(order: u32) -> Bits {
    return select(order - SIGN, SIGN | (SIGN - order), order < SIGN);
}

// x / 2^count, to nearest with ties to even. x is below 2^31, and count is 1 to 31.
fn shift_rounding(x: u32, count: u32) -> u32 {
    return (x + (1u << (count - 1)) - 1 + ((x >> count) & 1)) >> count;
}

// The least power of two that is not below a non-negative x.
fn power_of_two_from(x: Bits) -> Bits {
    if x <= 1 {
        return x;
    }
    let normal = (x + LEAST_NORMAL - 1) & INFINITY;
    return select(normal, 2u << firstLeadingBit(x - 1), x < LEAST_NORMAL);
}
