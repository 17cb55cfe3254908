// Functions whose errors, under WGSL's rules, stay within what the back end declares.
// uses: bits

const LOG2_E = 1.4426950408889634;
const LN_2 = 0.6931471805599453;

// For x up to 0. WGSL lets the error of exp2 grow with its argument, so only a fraction goes in.
fn exponential(x: f32) -> f32 {
    let power = max(x, -100.0) * LOG2_E;
    let whole = round(power);
    return exp2(power - whole) * number(u32(max(i32(whole) + 127, 0)) << 23);
}

fn logarithm(x: f32) -> f32 {
    return log2(x) * LN_2;
}

fn sigmoid(x: f32) -> f32 {
    let small = exponential(-abs(x));
    return select(small, 1.0, x >= 0.0) / (1.0 + small);
}

// ln(1 + e^x). WGSL's own logarithm promises no relative accuracy near 1, so this sums that of atanh.
fn softplus(x: f32) -> f32 {
    let small = exponential(-abs(x));
    let z = small / (2.0 + small);
    var series = 0.0;
    for (var odd = 15.0; odd > 0.0; odd -= 2.0) {
        series = series * z * z + 1.0 / odd;
    }
    return max(x, 0.0) + 2.0 * z * series;
}

// WGSL's own tanh promises no relative accuracy near 0, and may overflow far from it.
fn hyperbolic_tangent(x: f32) -> f32 {
    let square = min(x * x, 1.0);
    var series = -929569.0 / 638512875.0 * square + 21844.0 / 6081075.0;
    series = (series * square - 1382.0 / 155925.0) * square + 62.0 / 2835.0;
    series = ((series * square - 17.0 / 315.0) * square + 2.0 / 15.0) * square - 1.0 / 3.0;
    let small = exponential(-2.0 * abs(x));
    let far = sign(x) * (1.0 - small) / (1.0 + small);
    return select(far, x + x * square * series, abs(x) < 0.55);
}

// A score that stands for minus infinity, and whose distance to any other is finite.
const HIDDEN = -1e38;

// Infinities become HIDDEN and its opposite.
fn bounded(x: Bits) -> f32 {
    return number(min(magnitude(x), bits(-HIDDEN)) | (x & SIGN));
}

fn softmax_weight(score: f32, top: f32) -> f32 {
    return select(exponential(score - top), 0.0, score == HIDDEN);
}
