// `turboquant_encode`, into `slots` or into a cache. A workgroup takes a head of a token.
// uses: exact, lanes, turboquant

struct Args {
    slot: Slot,
    key: Tensor,
    // For a codebook.
    rotated: Tensor,
    value: Tensor,
    // By page, token, head and byte. Without a mapping, each token has a page.
    pages: Tensor,
    slot_mapping: Tensor,
    page_size: u32,
    heads: u32,
}

fn run_group(group: u32) {
    let token = group / args.heads;
    let head = group % args.heads;
    let place = select(i32(token), read_int(args.slot_mapping, token), exists(args.slot_mapping));
    if place < 0 {
        return;
    }
    let page = sub2(args.pages, u32(place) / args.page_size, u32(place) % args.page_size);
    let address = address_of(page, head);
    encode_key(sub2(args.key, token, head), sub2(args.rotated, token, head), address);
    encode_value(sub2(args.value, token, head), address);
    let end = args.slot.step_at + 4;
    if lane == 0 && !exists(args.slot_mapping) {
        store_bytes(address + end, args.slot.bytes - end, 0);
    }
}

// A code may straddle two bytes, and these two words.
fn store_code(stream: u32, code_bits: u32, dim: u32, code: u32) {
    let bit = dim * code_bits;
    let field = vec2u((1u << code_bits) - 1, code) << vec2u(bit % 8);
    store_field(stream + bit / 8, field.x & 0xFF, field.y);
    if field.x > 0xFF {
        store_field(stream + bit / 8 + 1, field.x >> 8, field.y >> 8);
    }
}

fn encode_key(key: Tensor, rotated: Tensor, address: u32) {
    var squares = 0.0;
    for (var dim = lane; dim < args.slot.width; dim += LANES) {
        let x = read(key, dim);
        squares += x * x;
    }
    let norm = sqrt(sum_of_lanes(squares));
    let has_codebook = exists(args.slot.centroids);
    if lane == 0 && has_codebook {
        store_bytes(address + args.slot.norm_at, 2, encode(F16, bits(norm)));
    }
    for (var dim = lane; dim < args.slot.width; dim += LANES) {
        var code = fp8_key(read_bits(key, dim));
        if has_codebook {
            code = nearest_centroid(read(rotated, dim) / (norm + 1e-8));
        }
        store_code(address, args.slot.key_bits, dim, code);
    }
}

fn nearest_centroid(x: f32) -> u32 {
    var code = 0u;
    for (var stride = 1u << (args.slot.key_bits - 1); stride > 0; stride /= 2) {
        let next = code + stride;
        let below = read(args.slot.centroids, next - 1);
        let threshold = (below + read(args.slot.centroids, next)) * 0.5;
        code = select(code, next, threshold <= x);
    }
    return code;
}

// e4b15 truncates to f16, and then sends ties away from zero.
fn fp8_key(x: Bits) -> u32 {
    let size = min(magnitude(x), bits(1.75));
    let nearest = encode(F16, size);
    let truncated = nearest - u32(decode(F16, nearest) > size);
    let e4b15 = ((x & SIGN) >> 24) | ((truncated + 0x40) >> 7);
    return select(encode_saturating(E4M3, x), e4b15, args.slot.is_e4b15 != 0);
}

// The minimum is stored as f16, and must not become infinite.
fn read_within_f16(value: Tensor, dim: u32) -> Bits {
    let x = read_bits(value, dim);
    return (x & SIGN) | min(magnitude(x), bits(65504.0));
}

fn encode_value(value: Tensor, address: u32) {
    // The highest rank, and the complement of the lowest.
    var ends = vec2u();
    for (var dim = lane; dim < args.slot.width; dim += LANES) {
        let order = rank(read_within_f16(value, dim));
        ends = max(ends, vec2u(order, ~order));
    }
    let most = of_rank(max_of_lanes(ends.x));
    let least = of_rank(~max_of_lanes(ends.y));
    let last_code = bits(f32((1u << args.slot.value_bits) - 1));
    let step = max(divide(add(most, least ^ SIGN), last_code), bits(1e-8));
    if lane == 0 {
        store_bytes(address + args.slot.step_at, 4, encode(F16, step) | (encode(F16, least) << 16));
    }
    for (var dim = lane; dim < args.slot.width; dim += LANES) {
        let level = add(divide(add(read_within_f16(value, dim), least ^ SIGN), step), bits(0.5));
        let code = select(u32(number(min(level, last_code))), 0, is_nan(level));
        store_code(address + args.slot.values_at, args.slot.value_bits, dim, code);
    }
}
