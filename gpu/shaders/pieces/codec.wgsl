// Conversions between f32 and the narrower floating-point formats, exact to the bit.
// uses: bits

// What a format has above its largest value.
const IEEE = 0u;
const NAN_ONLY = 1u;
const UNSIGNED_ZERO = 2u;
const FINITE = 3u;

struct Format {
    sign_bit: u32,
    fraction_bits: u32,
    bias: u32,
    largest_code: u32,
    nan_code: u32,
    // A struct among the arguments takes a multiple of 16 bytes.
    @size(12) specials: u32,
}

const BF16 = Format(0x8000, 7, 127, 0x7F7F, 0x7FC0, IEEE);
const F16 = Format(0x8000, 10, 15, 0x7BFF, 0x7E00, IEEE);
const E4M3 = Format(0x80, 3, 7, 0x7E, 0x7F, NAN_ONLY);
const E2M1 = Format(0x8, 1, 1, 0x7, 0, FINITE);

fn decode(format: Format, code: u32) -> Bits {
    let size = code & (format.sign_bit - 1);
    let rebias = (127 - format.bias) << 23;
    let normal = (size << (23 - format.fraction_bits)) + rebias;
    // Under a smaller bias a subnormal is a normal f32, so this product is exact.
    let subnormal = bits(f32(i32(size)) * number(rebias + ((1 - format.fraction_bits) << 23)));
    var x = select(normal, subnormal, ((size >> format.fraction_bits) == 0) & (rebias != 0));
    let is_infinite = (format.specials == IEEE) & (size == format.largest_code + 1);
    x = select(x, select(NAN, INFINITY, is_infinite), size > format.largest_code);
    x = select(x, NAN, (format.specials == UNSIGNED_ZERO) & (code == format.sign_bit));
    return x | select(0, SIGN, code != size);
}

fn encode(format: Format, x: Bits) -> u32 {
    return encode_up_to(format, x, format.largest_code + u32(format.specials != FINITE));
}

fn encode_saturating(format: Format, x: Bits) -> u32 {
    return encode_up_to(format, x, format.largest_code);
}

fn encode_up_to(format: Format, x: Bits, last_code: u32) -> u32 {
    let field = max(magnitude(x) >> 23, 1);
    let significand = magnitude(x) - ((field - 1) << 23);
    let exponent = i32(field + format.bias) - 127;
    let dropped = min(24 - format.fraction_bits + u32(max(1 - exponent, 0)), 31);
    let binades = u32(max(exponent - 1, 0)) << format.fraction_bits;
    let size = min(binades + shift_rounding(significand << 1, dropped), last_code);
    let has_sign = (x >= SIGN) & ((size != 0) | (format.specials != UNSIGNED_ZERO));
    return select(size | select(0, format.sign_bit, has_sign), format.nan_code, is_nan(x));
}

fn rounded(format: Format, x: Bits) -> Bits {
    return decode(format, encode(format, x));
}

fn rounded_saturating(format: Format, x: Bits) -> Bits {
    return decode(format, encode_saturating(format, x));
}

fn narrowed(format: Format, x: f32) -> f32 {
    return number(rounded(format, bits(x)));
}

fn decode_e8m0(code: u32) -> Bits {
    return select(max(code << 23, LEAST_NORMAL / 2), NAN, code == 0xFF);
}

// Ties go up. Zero, negative values and overflow give NaN, unless it saturates.
fn encode_e8m0(x: Bits, saturates: bool) -> u32 {
    if is_nan(x) {
        return 0xFF;
    }
    if x == 0 || x >= SIGN {
        return select(0xFFu, 0u, saturates);
    }
    let normal = (x + LEAST_NORMAL / 2) >> 23;
    let code = select(normal, u32(x >= LEAST_NORMAL / 4 * 3), x < LEAST_NORMAL);
    return min(code, select(0xFFu, 0xFEu, saturates));
}
