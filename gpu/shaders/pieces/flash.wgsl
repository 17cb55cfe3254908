// Flash attention of one block over one split of its keys: tiles of 64 keys, an online softmax in
// f32, and P rounded before it meets V. `attention_finish` merges the splits.
//
// The kernel has `args.walk`, and defines `Place`, which has `is_live`, and these:
//   open_keys(first, end)             the keys of the split that can be live
//   locate(key)                       a key's place
//   key_quad(place, dim), value_quad  four channels, with zeros past the end
//   score(key, column, product)       of the lane's row, or HIDDEN
//   weigh(first_key, columns)         turns that row of the tile into weights; see `absorb`
// uses: block, maths, product

struct Walk {
    q: Tensor,
    blocks: Tensor,
    // The weighted sums of V, and for each the top score and the sum of the weights.
    partials: Tensor,
    totals: Tensor,
    p_format: Format,
    block_count: u32,
    group: u32,
    head_size: u32,
    v_head_size: u32,
    split_keys: u32,
}

// Groups of keys that act together are never cut by a tile.
const KEY_ALIGNMENT = 16u;

var<workgroup> places: array<Place, SIDE>;
// Quad q of key k is at q * DEPTH + k.
var<workgroup> values: array<vec4f, SIDE * DEPTH / 4>;
// What each row's earlier sums are multiplied by.
var<workgroup> shrinks: array<f32, SIDE>;

var<private> block: Block;
var<private> row: Row;
var<private> own_place: Place;
var<private> top: f32;
var<private> total: f32;

fn run_group(group: u32) {
    block = block_of_part(args.walk.blocks, args.walk.block_count, group);
    let split = group - block.first_part;
    row = own_row(block, args.walk.group);
    top = HIDDEN;
    total = 0.0;

    let first_partial = block.first_partial + split * block.rows;
    let start = block.start / KEY_ALIGNMENT * KEY_ALIGNMENT + split * args.walk.split_keys;
    let end = open_keys(start, min(start + args.walk.split_keys, block.end));
    for (var first = start; first < end; first += SIDE) {
        let key = first + lane;
        own_place = Place();
        if key >= block.start && key < end {
            own_place = locate(key);
        }
        workgroupBarrier();
        places[lane] = own_place;
        multiply_into_tile(block.rows, args.walk.head_size);
        let keys = min(end - first, SIDE);
        if lane < block.rows {
            weigh(first, div_ceil(keys, KEY_ALIGNMENT) * KEY_ALIGNMENT);
        }
        for (var dim = 0u; dim < args.walk.v_head_size; dim += SIDE) {
            add_to_partials(weigh_values(keys, dim), first_partial, dim, first == start);
        }
    }
    if lane < block.rows {
        let totals = sub(args.walk.totals, first_partial + lane);
        write_code(totals, 0, bits(top));
        write_code(totals, 1, bits(total));
    }
}

fn row_quad(dim: u32) -> vec4f {
    return read_quad(sub2(args.walk.q, row.token, row.head), dim, args.walk.head_size);
}

fn column_quad(dim: u32) -> vec4f {
    return select(vec4f(), key_quad(own_place, dim), own_place.is_live);
}

// Turns the lane's row of products into scores, and returns the largest.
fn score_row(first_key: u32, columns: u32) -> f32 {
    var largest = HIDDEN;
    for (var column = 0u; column < columns; column++) {
        let x = score(first_key + column, column, tile_entry(lane, column));
        set_own_entry(column, x);
        largest = max(largest, x);
    }
    return largest;
}

fn raise_top(largest: f32) {
    let raised = max(top, largest);
    let shrink = select(softmax_weight(top, raised), 1.0, top == raised);
    shrinks[lane] = shrink;
    total *= shrink;
    top = raised;
}

// The step of the online softmax, on the lane's row of scores.
fn absorb(columns: u32, largest: f32) {
    raise_top(largest);
    var sum = 0.0;
    for (var column = 0u; column < columns; column++) {
        let weight = softmax_weight(tile_entry(lane, column), top);
        set_own_entry(column, narrowed(args.walk.p_format, weight));
        sum += weight;
    }
    total += sum;
}

fn four_values(first: u32) -> mat4x4f {
    return mat4x4f(values[first], values[first + 1], values[first + 2], values[first + 3]);
}

// The tile's weights times 64 channels of V.
fn weigh_values(keys: u32, first_dim: u32) -> Sums {
    var sums = Sums();
    for (var first = 0u; first < keys; first += DEPTH) {
        let place = places[first + lane % DEPTH];
        workgroupBarrier();
        for (var quad = lane / DEPTH; quad < SIDE / 4; quad += LANES / DEPTH) {
            let value = value_quad(place, first_dim + 4 * quad);
            values[quad * DEPTH + lane % DEPTH] = select(vec4f(), value, place.is_live);
        }
        workgroupBarrier();
        let quads = select(0, div_ceil(min(keys - first, DEPTH), 4), first_own_row() < block.rows);
        for (var quad = 0u; quad < quads; quad++) {
            let at = first_own_column() / 4 * DEPTH + 4 * quad;
            sums = accumulate(sums, first / 4 + quad, four_values(at), four_values(at + DEPTH));
        }
    }
    return sums;
}

// The running sums lie in storage, so that any head size fits. Each belongs to one lane.
fn add_to_partials(sums: Sums, first_partial: u32, first_dim: u32, is_first: bool) {
    var quads = quads_of(sums);
    for (var at = 0u; at < select(0u, 16u, first_own_row() < block.rows); at++) {
        let own = first_own_row() + at % 8;
        let dim = first_dim + first_own_column() + at / 8 * 4;
        if own < block.rows && dim < args.walk.v_head_size {
            let word = address_of(sub(args.walk.partials, first_partial + own), dim) / 4;
            let held = vec4u(
                load_word(word), load_word(word + 1), load_word(word + 2), load_word(word + 3),
            );
            let earlier = bitcast<vec4f>(select(held, vec4u(), is_first));
            let sum = bitcast<vec4u>(earlier * shrinks[own] + quads[at]);
            store_word(word, sum.x);
            store_word(word + 1, sum.y);
            store_word(word + 2, sum.z);
            store_word(word + 3, sum.w);
        }
    }
}
