// The slots of a TurboQuant cache. The kernel has `args.slot`.
// uses: tensor

struct Slot {
    // Absent for FP8 keys.
    centroids: Tensor,
    width: u32,
    key_bits: u32,
    value_bits: u32,
    is_e4b15: u32,
    // Where the fields start, in bytes. The minimum follows the step.
    norm_at: u32,
    values_at: u32,
    step_at: u32,
    bytes: u32,
}

// A slot, with the numbers that its codes need.
struct Opened {
    address: u32,
    key_factor: f32,
    step: Bits,
    minimum: Bits,
}

// Four codes of a stream, from a multiple of four on.
fn code_quad(stream: u32, code_bits: u32, first: u32) -> vec4u {
    let bit = first * code_bits;
    let stored = load_unaligned(stream + bit / 8) >> (bit % 8);
    return (vec4u(stored) >> (vec4u(0, 1, 2, 3) * code_bits)) & vec4u((1u << code_bits) - 1);
}

fn key_point(code: u32) -> Bits {
    if exists(args.slot.centroids) {
        return read_code(args.slot.centroids, code);
    }
    // The fields of e4b15 are the top of an f16 whose exponent has a leading zero.
    let e4b15 = decode(F16, ((code & 0x80) << 8) | ((code & 0x7F) << 7));
    return select(decode(E4M3, code), e4b15, args.slot.is_e4b15 != 0);
}

// Before the key is given its norm.
fn key_points(address: u32, first: u32) -> vec4u {
    let codes = code_quad(address, args.slot.key_bits, first);
    return vec4u(key_point(codes.x), key_point(codes.y), key_point(codes.z), key_point(codes.w));
}

fn value_codes(address: u32, first: u32) -> vec4f {
    return vec4f(code_quad(address + args.slot.values_at, args.slot.value_bits, first));
}

fn open_slot(address: u32) -> Opened {
    var key_factor = 1.0;
    if exists(args.slot.centroids) {
        var squares = vec4f();
        for (var first = 0u; first < args.slot.width; first += 4) {
            let points = bitcast<vec4f>(key_points(address, first));
            squares += points * points;
        }
        let norm = number(decode(F16, load_unaligned(address + args.slot.norm_at) & 0xFFFF));
        key_factor = norm * inverseSqrt(dot(squares, vec4f(1.0)) + 1e-16);
    }
    let halves = load_unaligned(address + args.slot.step_at);
    return Opened(address, key_factor, decode(F16, halves & 0xFFFF), decode(F16, halves >> 16));
}
