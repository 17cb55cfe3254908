// The indexer's logits. A workgroup takes 64 keys of a row, and 64 heads at a time.
// uses: page_table, product, window

struct Args {
    q: Tensor,
    weights: Tensor,
    // By page and token. Contiguous keys are one page, and have no table.
    keys: Tensor,
    key_scales: Tensor,
    table: PageTable,
    window: Window,
    logits: Tensor,
    heads: u32,
    width: u32,
    scale: f32,
}

var<private> q_row: Tensor;
var<private> key_row: Tensor;
var<private> is_visible: bool;

fn run_group(group: u32) {
    let tiles = div_ceil(args.window.columns, SIDE);
    let row = group / tiles;
    let first = group % tiles * SIDE;
    let column = first + lane;
    let visible = visible_columns(args.window, row);

    var page = 0;
    var token = column;
    if exists(args.table.pages) {
        page = page_of(args.table, row, column);
        token %= args.table.page_size;
    }
    is_visible = column >= visible.x && column < visible.y && page >= 0;
    key_row = sub2(args.keys, u32(page), token);

    var sum = 0.0;
    let heads = select(0, args.heads, first < visible.y && first + SIDE > visible.x);
    for (var first_head = 0u; first_head < heads; first_head += SIDE) {
        let rows = min(heads - first_head, SIDE);
        q_row = sub2(args.q, row, first_head + min(lane, rows - 1));
        multiply_into_tile(rows, args.width);
        for (var head = 0u; head < rows; head++) {
            let weight = read(sub(args.weights, row), first_head + head);
            sum += weight * max(tile_entry(head, lane), 0.0);
        }
    }

    var logit = MINUS_INFINITY;
    if is_visible {
        let stored = load_unaligned(sub2(args.key_scales, u32(page), token).address);
        logit = bits(sum * args.scale * select(1.0, number(stored), exists(args.key_scales)));
    }
    if column < args.window.columns {
        write_code(sub(args.logits, row), column, logit);
    }
}

fn row_quad(dim: u32) -> vec4f {
    return read_quad(q_row, dim, args.width);
}

fn column_quad(dim: u32) -> vec4f {
    if !is_visible {
        return vec4f();
    }
    return read_quad(key_row, dim, args.width);
}
