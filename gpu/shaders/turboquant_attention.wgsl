// `turboquant_attention`, from the packed bytes. The queries are rotated, not the keys.
// uses: flash, kv_cache, turboquant

struct Args {
    walk: Walk,
    slot: Slot,
    cache: Cache,
    scale: f32,
}

struct Place {
    is_live: bool,
    slot: Opened,
}

fn open_keys(first: u32, end: u32) -> u32 {
    return end;
}

fn locate(key: u32) -> Place {
    let slot = cached_row(args.cache, block.sequence, key, block.kv_head);
    return Place(true, open_slot(slot.address));
}

fn within_width(quad: vec4f, dim: u32) -> vec4f {
    return select(vec4f(), quad, dim + vec4u(0, 1, 2, 3) < vec4u(args.slot.width));
}

fn key_quad(place: Place, dim: u32) -> vec4f {
    let points = bitcast<vec4f>(key_points(place.slot.address, dim));
    return within_width(points * place.slot.key_factor, dim);
}

fn value_quad(place: Place, dim: u32) -> vec4f {
    if dim >= args.slot.width {
        return vec4f();
    }
    let codes = value_codes(place.slot.address, dim);
    return within_width(codes * number(place.slot.step) + number(place.slot.minimum), dim);
}

fn score(key: u32, column: u32, product: f32) -> f32 {
    return select(HIDDEN, product * args.scale, key < block.keys);
}

fn weigh(first_key: u32, columns: u32) {
    absorb(columns, score_row(first_key, columns));
}
