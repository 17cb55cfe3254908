// The operation `rms_norm`, with its residual and its gate. A workgroup takes a head of a token.
// uses: exact, lanes, maths, tensor

struct Args {
    // All by token and head.
    x: Tensor,
    weight: Tensor,
    residual: Tensor,
    new_residual: Tensor,
    gate: Tensor,
    y: Tensor,
    heads: u32,
    width: u32,
    gate_is_before: u32,
    gate_is_silu: u32,
    eps: f32,
    weight_offset: f32,
}

var<private> place: vec2u;

fn own(tensor: Tensor) -> Tensor {
    return sub2(tensor, place.x, place.y);
}

// The stored residual is defined to the bit.
fn sum(dim: u32) -> Bits {
    return add(read_bits(own(args.x), dim), read_bits(own(args.residual), dim));
}

// The activated gate, or 1 if none comes at this place.
fn gate(dim: u32, is_before: bool) -> f32 {
    let g = read(own(args.gate), dim);
    let is_here = exists(args.gate) & ((args.gate_is_before != 0) == is_before);
    return select(1.0, sigmoid(g) * select(1.0, g, args.gate_is_silu != 0), is_here);
}

fn run_group(group: u32) {
    place = vec2u(group / args.heads, group % args.heads);
    var squares = 0.0;
    for (var dim = lane; dim < args.width; dim += LANES) {
        let h = sum(dim);
        write_bits(own(args.new_residual), dim, h);
        let gated = number(h) * gate(dim, true);
        squares += gated * gated;
    }
    let factor = inverseSqrt(sum_of_lanes(squares) / f32(args.width) + args.eps);
    for (var dim = lane; dim < args.width; dim += LANES) {
        let weight = select(1.0, args.weight_offset + read(own(args.weight), dim), exists(args.weight));
        write(own(args.y), dim, number(sum(dim)) * gate(dim, true) * factor * weight * gate(dim, false));
    }
}
