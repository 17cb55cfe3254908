// `gated_activation`. An item is an element of `y`.
// uses: items, maths, tensor

const SILU = 0u;
const GELU = 1u;

struct Args {
    x: Tensor,
    // By token, its one head, and channel.
    y: Tensor,
    width: u32,
    activation: u32,
    interleaved: u32,
    limit: f32,
    alpha: f32,
    up_offset: f32,
}

// (1 + erf(g / sqrt(2))) / 2, by formula 7.1.26 of Abramowitz and Stegun.
fn normal_share(g: f32) -> f32 {
    let z = abs(g) * 0.70710678;
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = (((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592;
    let tail = 0.5 * t * series * exponential(-z * z);
    return select(tail, 1.0 - tail, g >= 0.0);
}

// What the activation multiplies the gate by.
fn share(g: f32) -> f32 {
    if args.activation == SILU {
        return sigmoid(args.alpha * g);
    }
    // Both GELUs are lines out there, and no power may overflow.
    let near = clamp(g, -100.0, 100.0);
    if args.activation == GELU {
        return normal_share(near);
    }
    return sigmoid(1.59576912 * near * (1.0 + 0.044715 * near * near));
}

fn run_item(item: u32) {
    let channel = item % args.width;
    let x = sub(args.x, item / args.width);
    let columns = select(channel + vec2u(0, args.width), 2 * channel + vec2u(0, 1), args.interleaved != 0);
    let g = min(read(x, columns.x), args.limit);
    let up = clamp(read(x, columns.y), -args.limit, args.limit) + args.up_offset;
    write(sub2(args.y, item / args.width, 0), channel, g * share(g) * up);
}
