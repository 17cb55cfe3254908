// Quantizes blocks of a row to MX, NVFP4 or 8-bit integers. An item is a block.
// uses: exact, items, tensor

struct Args {
    x: Tensor,
    // Either the codes and their scales, or the values that they stand for.
    q: Tensor,
    scale: Tensor,
    values: Tensor,
    elements: Format,
    is_int8: u32,
    is_nvfp4: u32,
    // From this fraction of the largest magnitude on, an MX scale is doubled.
    threshold: Bits,
    // The exponent of the largest code.
    top_exponent: u32,
    global_inv: Bits,
    floor: Bits,
    size: u32,
    // The blocks in a row.
    blocks: u32,
    is_tiled: u32,
}

// How a block is scaled.
struct Scaling {
    code: u32,
    // From a value to a code, and back.
    factor: Bits,
    unit: Bits,
}

fn scaling_of(amax: Bits) -> Scaling {
    if args.is_int8 != 0 {
        let reach = max(amax, args.floor);
        return Scaling(0, divide(bits(127.0), reach), divide(reach, bits(127.0)));
    }
    if args.is_nvfp4 != 0 {
        let code = encode_saturating(E4M3, multiply(args.global_inv, multiply(amax, bits(1.0 / 6.0))));
        let scale = decode(E4M3, code);
        let factor = divide(ONE, multiply(scale, divide(ONE, args.global_inv)));
        return Scaling(code, select(factor, 0, scale == 0), divide(scale, args.global_inv));
    }
    let parts = unpack(amax);
    let is_raised = (ONE | (parts.significand & 0x7FFFFF)) >= args.threshold;
    let exponent = parts.exponent - i32(args.top_exponent) + i32(is_raised);
    let code = select(u32(clamp(exponent, 0, 254)), 0, amax == 0);
    return Scaling(code, decode_e8m0(254 - code), decode_e8m0(code));
}

// Ties go away from zero.
fn nearest_integer(x: f32) -> Bits {
    let whole = trunc(x);
    return bits(whole + select(0.0, sign(x), abs(x - whole) >= 0.5));
}

fn run_item(item: u32) {
    let row = item / args.blocks;
    let block = item % args.blocks;
    let x = sub(args.x, row);
    let first = block * args.size;
    var amax = 0u;
    for (var at = first; at < first + args.size; at++) {
        amax = max(amax, magnitude(read_bits(x, at)));
    }
    let scaling = scaling_of(amax);

    let width = div_ceil(args.blocks, 4) * 4;
    let tiled = 128 * (row / 128 * width + block / 4 * 4) + 16 * (row % 32) + 4 * (row / 32 % 4) + block % 4;
    let place = select(vec2u(row, block), vec2u(tiled / width, tiled % width), args.is_tiled != 0);
    write_code(sub(args.scale, place.x), place.y, scaling.code);

    let has_nibbles = args.elements.sign_bit == 8;
    var previous = 0u;
    for (var at = first; at < first + args.size; at++) {
        let scaled = multiply(read_bits(x, at), scaling.factor);
        let code = encode_saturating(args.elements, scaled);
        let value = select(decode(args.elements, code), nearest_integer(number(scaled)), args.is_int8 != 0);
        write_bits(sub(args.values, row), at, multiply(value, scaling.unit));
        if !has_nibbles {
            write_code(sub(args.q, row), at, code);
        } else if at % 2 == 1 {
            write_code(sub(args.q, row), at / 2, previous | (code << 4));
        }
        previous = code;
    }
}
