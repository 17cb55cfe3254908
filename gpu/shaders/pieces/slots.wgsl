// y = a wᵀ, with block scales, experts, a bias and a factor for each row, all optional. A row is a
// slot: one choice of one token. A workgroup takes 64 slots by 64 rows of w.
// The kernel defines `column_quad`, which reads the weights.
// uses: product, tensor, weights

struct Args {
    // By token and choice, as are `y` and `factors`.
    a: Tensor,
    a_scale: Tensor,
    // By expert, as is `bias`.
    w: Tensor,
    w_scale: Tensor,
    // In place of those two, for a format of `linear`.
    matrix: Matrix,
    bias: Tensor,
    factors: Tensor,
    y: Tensor,
    // What `moe_align` gave. Without them the slots are in order, and there is one expert.
    sorted_slots: Tensor,
    block_experts: Tensor,
    // What a scale and a scaled weight are rounded to.
    weight_format: Format,
    // What the sum is rounded to before the bias.
    sum_format: Format,
    slots: u32,
    choices: u32,
    columns: u32,
    depth: u32,
    block_rows: u32,
    block_depth: u32,
}

var<private> a_row: Tensor;
var<private> a_scales: Tensor;
// The expert and the row of the lane's weights.
var<private> w_place: vec2u;

var<workgroup> live_rows: atomic<u32>;

fn run_group(group: u32) {
    let column_tiles = div_ceil(args.columns, SIDE);
    let block = group / column_tiles;
    let first_column = group % column_tiles * SIDE;
    let expert = read_int(args.block_experts, block);
    if expert < 0 {
        return;
    }
    let place = block * SIDE + lane;
    let slot = select(place, read_code(args.sorted_slots, place), exists(args.sorted_slots));
    let is_live = slot < args.slots;
    let token = select(0, slot / args.choices, is_live);
    let choice = select(0, slot % args.choices, is_live);
    a_row = sub2(args.a, token, choice);
    a_scales = sub2(args.a_scale, token, choice);
    w_place = vec2u(u32(expert), min(first_column + lane, args.columns - 1));

    multiply_into_tile(count_live_rows(is_live), args.depth);
    if is_live {
        let factor = select(1.0, read(sub(args.factors, token), choice), exists(args.factors));
        let y = sub2(args.y, token, choice);
        for (var at = 0u; at < min(args.columns - first_column, SIDE); at++) {
            let sum = narrowed(args.sum_format, tile_entry(lane, at));
            let bias = read(sub(args.bias, u32(expert)), first_column + at);
            write(y, first_column + at, (sum + bias) * factor);
        }
    }
}

// The live slots of a block come first.
fn count_live_rows(is_live: bool) -> u32 {
    if lane == 0 {
        atomicStore(&live_rows, 0u);
    }
    workgroupBarrier();
    atomicAdd(&live_rows, u32(is_live));
    workgroupBarrier();
    return atomicLoad(&live_rows);
}

fn scales_from(scales: Tensor, first: u32) -> vec4f {
    let at = min(first + vec4u(0, 1, 2, 3), vec4u(args.depth - 1)) / max(args.block_depth, 1);
    let codes = vec4u(
        read_code(scales, at.x), read_code(scales, at.y),
        read_code(scales, at.z), read_code(scales, at.w),
    );
    return select(vec4f(1.0), bitcast<vec4f>(codes), exists(scales));
}

fn row_quad(first: u32) -> vec4f {
    return read_quad(a_row, first, args.depth) * scales_from(a_scales, first);
}
