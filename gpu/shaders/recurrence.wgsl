// The delta rule and the scan, token by token. A workgroup takes 64 value channels of one head through
// one piece of a sequence, and each lane holds the state of one channel.
// uses: lanes, maths, tensor

const MOST_KEYS = 256u;
// The values of `Gate`, and then the scan.
const LOG_GATE = 0u;
const SOFTPLUS_GATE = 1u;
const SCAN_GATE = 3u;

struct Args {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    // `beta`, or the scan's `dt`.
    beta: Tensor,
    // `a_log`, or the scan's `a`.
    a: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    z: Tensor,
    out: Tensor,
    // By entry, head, value channel and key channel. Between two pieces, a state waits in `carried`.
    initial: Tensor,
    stored: Tensor,
    carried: Tensor,
    // Each has its first token, its number of tokens, and its first row of `stores`. Then come the entry
    // of `initial` that it starts from, and those of `carried` that it starts from and ends in.
    pieces: Tensor,
    // The entry of `stored` that takes the state before each token, and after a sequence's last.
    // Here and above, entries count from 1, and 0 is none.
    stores: Tensor,
    heads: u32,
    group: u32,
    key_size: u32,
    value_size: u32,
    gate: u32,
    normalises: u32,
    squashes_beta: u32,
    scale: f32,
    eps: f32,
    gate_lower_bound: f32,
    beta_scale: f32,
    least_step: f32,
    largest_step: f32,
}

var<workgroup> query: array<f32, MOST_KEYS>;
var<workgroup> key: array<f32, MOST_KEYS>;
var<workgroup> alpha: array<f32, MOST_KEYS>;
var<workgroup> token_count: u32;
var<private> state: array<f32, MOST_KEYS>;

fn beta_of(token: u32, head: u32) -> f32 {
    let x = read(sub(args.beta, token), head);
    if args.gate != SCAN_GATE {
        return args.beta_scale * select(x, sigmoid(x), args.squashes_beta != 0);
    }
    var step = x + read(args.dt_bias, head);
    if args.squashes_beta != 0 {
        step = softplus(step);
    }
    return clamp(step, args.least_step, args.largest_step);
}

fn gamma_of(token: u32, head: u32, channel: u32, beta: f32) -> f32 {
    if args.gate == SCAN_GATE {
        return read(args.a, head) * beta;
    }
    let g = read(sub2(args.g, token, head), channel);
    if args.gate == LOG_GATE {
        return g;
    }
    let rate = exponential(read(args.a, head));
    let x = g + read(sub(args.dt_bias, head), channel);
    if args.gate == SOFTPLUS_GATE {
        return -rate * softplus(x);
    }
    return args.gate_lower_bound * sigmoid(rate * x);
}

// Returns the factors of the query and the key, which stay as they came.
fn prepare(token: u32, head: u32, beta: f32) -> vec2f {
    var squares = vec2f();
    for (var at = lane; at < args.key_size; at += LANES) {
        let both = vec2f(read(sub2(args.q, token, head / args.group), at), read(sub2(args.k, token, head / args.group), at));
        query[at] = both.x;
        key[at] = both.y;
        alpha[at] = exponential(gamma_of(token, head, at, beta));
        squares += both * both;
    }
    let sums = vec2f(sum_of_lanes(squares.x), sum_of_lanes(squares.y));
    return vec2f(args.scale, 1.0) * select(vec2f(1.0), inverseSqrt(sums + args.eps), args.normalises != 0);
}

fn load_state(states: Tensor, entry: u32, head: u32, column: u32) {
    for (var at = 0u; at < args.key_size && entry != 0; at++) {
        state[at] = read(sub(sub2(states, entry - 1, head), column), at);
    }
}

fn store_state(states: Tensor, entry: u32, head: u32, column: u32) {
    for (var at = 0u; at < args.key_size && entry != 0; at++) {
        write(sub(sub2(states, entry - 1, head), column), at, state[at]);
    }
}

fn step(token: u32, head: u32, column: u32, beta: f32, factors: vec2f) {
    var predicted = 0.0;
    for (var at = 0u; at < args.key_size; at++) {
        state[at] *= alpha[at];
        predicted += key[at] * factors.y * state[at];
    }
    let v = read(sub2(args.v, token, head), column);
    let w = beta * select(v - predicted, v, args.gate == SCAN_GATE);
    var y = 0.0;
    for (var at = 0u; at < args.key_size; at++) {
        state[at] += key[at] * factors.y * w;
        y += query[at] * factors.x * state[at];
    }
    y += read(sub(args.d, head), column) * v;
    let z = read(sub2(args.z, token, head), column);
    write(sub2(args.out, token, head), column, select(y, y * (z * sigmoid(z)), exists(args.z)));
}

fn run_group(group: u32) {
    let tiles = div_ceil(args.value_size, LANES);
    let piece = sub(args.pieces, group / tiles / args.heads);
    let head = group / tiles % args.heads;
    let column = group % tiles * LANES + lane;
    let is_live = column < args.value_size;
    if lane == 0 {
        token_count = read_code(piece, 1);
    }
    // The barriers in the loop need a count that the compiler knows to be the same for all lanes.
    let count = workgroupUniformLoad(&token_count);
    if is_live {
        load_state(args.initial, read_code(piece, 3), head, column);
        load_state(args.carried, read_code(piece, 4), head, column);
    }
    for (var at = 0u; at <= count; at++) {
        if is_live {
            store_state(args.stored, read_code(args.stores, read_code(piece, 2) + at), head, column);
        }
        if at < count {
            let token = read_code(piece, 0) + at;
            let beta = beta_of(token, head);
            let factors = prepare(token, head, beta);
            if is_live {
                step(token, head, column, beta, factors);
            }
            workgroupBarrier();
        }
    }
    if is_live {
        store_state(args.carried, read_code(piece, 5), head, column);
    }
}
