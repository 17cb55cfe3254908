// The keys, masks and biases of `attention`. The kernel has `args.dense`.
// uses: flash, kv_cache

struct Dense {
    k: Cache,
    v: Cache,
    alibi_slopes: Tensor,
    rel_logits: Tensor,
    rel_extent: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
    is_top_left: u32,
    // The keys that are visible before and after a row's position.
    left: i32,
    right: i32,
}

struct Place {
    is_live: bool,
    k: u32,
    v: u32,
}

var<private> position: i32;
var<private> slope: f32;

fn open_keys(first: u32, end: u32) -> u32 {
    let shift = select(i32(block.keys) - i32(block.queries), 0, args.dense.is_top_left != 0);
    position = i32(row.query) + shift;
    slope = read(args.dense.alibi_slopes, row.head);
    return end;
}

fn locate(key: u32) -> Place {
    let k = cached_row(args.dense.k, block.sequence, key, block.kv_head);
    let v = cached_row(args.dense.v, block.sequence, key, block.kv_head);
    return Place(true, k.address, v.address);
}

fn row_at(cache: Cache, address: u32) -> Tensor {
    return moved_to(sub(sub2(cache.pages, 0, 0), 0), address);
}

fn key_quad(place: Place, dim: u32) -> vec4f {
    return read_quad(row_at(args.dense.k, place.k), dim, args.walk.head_size);
}

fn value_quad(place: Place, dim: u32) -> vec4f {
    return read_quad(row_at(args.dense.v, place.v), dim, args.walk.v_head_size);
}

fn score(key: u32, column: u32, product: f32) -> f32 {
    let distance = position - i32(key);
    var x = product * args.dense.scale;
    if args.dense.softcap > 0.0 {
        x = args.dense.softcap * hyperbolic_tangent(x * args.dense.inverse_softcap);
    }
    x -= slope * f32(abs(distance));
    if u32(distance) < args.dense.rel_extent {
        x += read(sub2(args.dense.rel_logits, row.token, row.head), u32(distance));
    }
    let is_in_window = (distance <= args.dense.left) & (-distance <= args.dense.right);
    return select(HIDDEN, x, is_in_window & (key < block.keys));
}
