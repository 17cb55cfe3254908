// `sparse_attention`. A block is heads of one row, and its keys are the entries of the row's lists.
// The second list starts with a split, so that a workgroup meets one cache.
// uses: flash, latent

struct List {
    indices: Tensor,
    lengths: Tensor,
    // For each row, the entries from its first negative one on, if that ends the list.
    cut: Tensor,
    // One of these exists.
    plain: Tensor,
    packed: Packed,
    entries: u32,
    slots: u32,
    first_key: u32,
}

struct Args {
    walk: Walk,
    main: List,
    extra: List,
    scale: f32,
}

struct Place {
    is_live: bool,
    // Of a plain row, the address three times.
    planes: vec3u,
}

var<private> list: List;

fn open_keys(first: u32, end: u32) -> u32 {
    list = args.main;
    if first >= args.extra.first_key {
        list = args.extra;
    }
    var length = list.entries - read_code(list.cut, row.token);
    if exists(list.lengths) {
        length = min(length, read_count(list.lengths, row.token));
    }
    return min(end, list.first_key + length);
}

fn locate(key: u32) -> Place {
    let slot = u32(read_int(sub(list.indices, row.token), key - list.first_key));
    if slot >= list.slots {
        return Place();
    }
    let plain = vec3u(address_of(list.plain, slot));
    return Place(true, select(planes_of(list.packed, slot), plain, exists(list.plain)));
}

fn key_quad(place: Place, dim: u32) -> vec4f {
    if !place.is_live || dim >= args.walk.head_size {
        return vec4f();
    }
    if exists(list.plain) {
        return read_quad(moved_to(sub(list.plain, 0), place.planes.x), dim, args.walk.head_size);
    }
    var scale = 1.0;
    if dim < list.packed.coded {
        scale = number(scale_at(list.packed, place.planes, dim));
    }
    return bitcast<vec4f>(unscaled_quad(list.packed, place.planes, dim)) * scale;
}

// The channels past `v_dim` are summed too, and left out at the end.
fn value_quad(place: Place, dim: u32) -> vec4f {
    return key_quad(place, dim);
}

fn score(key: u32, column: u32, product: f32) -> f32 {
    return select(HIDDEN, product * args.scale, places[column].is_live);
}

fn weigh(first_key: u32, columns: u32) {
    absorb(columns, score_row(first_key, columns));
}
