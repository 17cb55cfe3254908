// IEEE f32 arithmetic in integers, for results that are defined to the bit. WGSL's own operators
// may round either way, be fused or reordered, and a division may be 2.5 steps off.
// uses: bits

// significand * 2^(exponent - 150). The significand has its top bit at 23, or is 0.
struct Unpacked {
    exponent: i32,
    significand: u32,
}

fn unpack(x: Bits) -> Unpacked {
    let field = max(magnitude(x) >> 23, 1);
    let significand = magnitude(x) - ((field - 1) << 23);
    let shift = countLeadingZeros(significand) - 8;
    return Unpacked(i32(field) - i32(shift), significand << shift);
}

// The f32 nearest to significand * 2^(exponent - 150). The significand is below 2^31. If digits
// were lost, it has at least 26 bits, and its last one is set.
fn pack(exponent: i32, significand: u32) -> Bits {
    let shift = countLeadingZeros(significand) - 1;
    let field = exponent + 7 - i32(shift);
    let dropped = u32(7 + max(1 - field, 0));
    let binades = u32(clamp(field, 1, 255) - 1) << 23;
    let size = min(binades + shift_rounding(significand << shift, min(dropped, 31)), INFINITY);
    return select(size, 0, (significand == 0) | (dropped > 31));
}

fn multiply(x: Bits, y: Bits) -> Bits {
    let a = unpack(x);
    let b = unpack(y);
    let highs = vec2u(a.significand, b.significand) >> vec2u(12);
    let lows = vec2u(a.significand, b.significand) & vec2u(0xFFF);
    let middle = highs.x * lows.y + lows.x * highs.y;
    let low = lows.x * lows.y + ((middle & 0xFFF) << 12);
    let high = highs.x * highs.y + (middle >> 12);
    let significand = ((high << 6) + (low >> 18)) | u32((low & 0x3FFFF) != 0);

    let larger = max(magnitude(x), magnitude(y));
    let finite = pack(a.exponent + b.exponent - 132, significand);
    let size = select(finite, INFINITY, !is_finite(larger));
    let is_undefined = is_nan(larger) | (!is_finite(larger) & (significand == 0));
    return select(size | ((x ^ y) & SIGN), NAN, is_undefined);
}

// Eight more bits of a quotient, and the remainder.
fn divide_further(so_far: vec2u, divisor: u32) -> vec2u {
    let digits = (so_far.y << 8) / divisor;
    return vec2u((so_far.x << 8) | digits, (so_far.y << 8) - digits * divisor);
}

fn divide(x: Bits, y: Bits) -> Bits {
    let a = unpack(x);
    let b = unpack(y);
    let shift = u32(a.significand < b.significand);
    var quotient = vec2u(1, (a.significand << shift) - b.significand);
    quotient = divide_further(quotient, b.significand);
    quotient = divide_further(quotient, b.significand);
    quotient = divide_further(quotient, b.significand);
    let significand = (quotient.x << 1) | u32(quotient.y != 0);

    let is_zero = (a.significand == 0) | !is_finite(y);
    let is_infinite = (b.significand == 0) | !is_finite(x);
    let exponent = a.exponent - b.exponent - i32(shift) + 125;
    let size = select(select(pack(exponent, significand), 0, is_zero), INFINITY, is_infinite);
    return select(size | ((x ^ y) & SIGN), NAN, is_nan(x) | is_nan(y) | (is_zero & is_infinite));
}

fn add(x: Bits, y: Bits) -> Bits {
    let is_ordered = magnitude(x) >= magnitude(y);
    let larger = select(y, x, is_ordered);
    let a = unpack(larger);
    let b = unpack(select(x, y, is_ordered));
    let gap = u32(min(a.exponent - b.exponent, 31));
    let kept = (b.significand << 6) >> gap;
    let aligned = kept | u32((kept << gap) != (b.significand << 6));
    let sum = (a.significand << 6) + select(aligned, 0 - aligned, (x ^ y) >= SIGN);

    let finite = pack(a.exponent - 6, sum) | (select(larger, x & y, sum == 0) & SIGN);
    return select(select(larger, NAN, (x ^ y) == SIGN), finite, is_finite(larger));
}
