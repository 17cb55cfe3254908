// The keys, masks and biases of `attention`. The kernel has `args.dense`.
// uses: flash, kv_cache

struct Dense {
    k: Cache,
    v: Cache,
    alibi_slopes: Tensor,
    rel_logits: Tensor,
    // By sequence, head, row and column.
    mask: Tensor,
    spans: Tensor,
    rel_extent: u32,
    scale: f32,
    softcap: f32,
    inverse_softcap: f32,
    is_top_left: u32,
    // The keys that are visible before and after a row's position.
    left: i32,
    right: i32,
    // How far a row may see ahead within a span.
    span_reach: i32,
    span_count: u32,
    chunk_size: i32,
    // The query heads, queries and keys that share an entry of the mask.
    mask_readers: u32,
    mask_rows: u32,
    mask_keys: u32,
    mask_is_newest: u32,
}

struct Place {
    is_live: bool,
    k: u32,
    v: u32,
}

var<private> position: i32;
var<private> slope: f32;
// The first key that the row sees, and the one after its last.
var<private> visible: vec2i;

fn open_keys(first: u32, end: u32) -> u32 {
    let shift = select(i32(block.keys) - i32(block.queries), 0, args.dense.is_top_left != 0);
    position = i32(row.query) + shift;
    slope = read(args.dense.alibi_slopes, row.head);
    visible = visible_keys();
    return end;
}

fn visible_keys() -> vec2i {
    var keys = vec2i(position - args.dense.left, position + args.dense.right + 1);
    for (var at = 0u; at < args.dense.span_count; at++) {
        let span = sub2(args.dense.spans, block.sequence, at);
        if read_int(span, 0) <= position && position < read_int(span, 1) {
            keys.y = max(keys.y, min(read_int(span, 1), position + args.dense.span_reach + 1));
        }
    }
    let size = args.dense.chunk_size;
    if size > 0 {
        let first = select(-size, position / size * size, position >= 0);
        keys = vec2i(max(keys.x, first), min(keys.y, first + size));
    }
    return vec2i(keys.x, min(keys.y, i32(block.keys)));
}

// The score of a visible key under the mask.
fn masked(key: u32, x: f32) -> f32 {
    let prefix = select(0, block.keys - block.queries, args.dense.mask_is_newest != 0);
    if key < prefix {
        return x;
    }
    let rows = sub2(args.dense.mask, block.sequence, row.head / args.dense.mask_readers);
    let entries = sub(rows, row.query / args.dense.mask_rows);
    let column = (key - prefix) / args.dense.mask_keys;
    if entries.mask == 0xFF {
        return select(x, HIDDEN, read_code(entries, column) == 0);
    }
    let bias = bounded(read_bits(entries, column));
    return select(max(x + bias, HIDDEN), HIDDEN, bias == HIDDEN);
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
    let is_visible = (i32(key) >= visible.x) & (i32(key) < visible.y);
    if exists(args.dense.mask) && is_visible {
        x = masked(key, x);
    }
    return select(HIDDEN, x, is_visible);
}
