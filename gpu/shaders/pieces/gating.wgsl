// The activation of a gated MLP.
// uses: maths, tensor

const SILU = 0u;
const GELU = 1u;

struct Gating {
    activation: u32,
    interleaved: u32,
    limit: f32,
    alpha: f32,
    // A struct among the arguments takes a multiple of 16 bytes.
    @size(16) up_offset: f32,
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
fn share(gating: Gating, g: f32) -> f32 {
    if gating.activation == SILU {
        return sigmoid(gating.alpha * g);
    }
    // Both GELUs are lines out there, and no power may overflow.
    let near = clamp(g, -100.0, 100.0);
    if gating.activation == GELU {
        return normal_share(near);
    }
    return sigmoid(1.59576912 * near * (1.0 + 0.044715 * near * near));
}

// The activated gate of a channel, and what it is multiplied by. The row has `width` of each.
fn gated_factors(gating: Gating, row: Tensor, channel: u32, width: u32) -> vec2f {
    let columns = select(channel + vec2u(0, width), 2 * channel + vec2u(0, 1), gating.interleaved != 0);
    let g = min(read(row, columns.x), gating.limit);
    return vec2f(g * share(gating, g), clamp(read(row, columns.y), -gating.limit, gating.limit) + gating.up_offset);
}
