// NVFP4 by the recipe `modelopt`.
// uses: codec, exact

const NVFP4_BLOCK = 16u;
// The largest code times the largest block scale.
const UNIT_AMAX = 2688.0;

fn global_scale(amax: Bits) -> Bits {
    return divide(amax, bits(UNIT_AMAX));
}

// The block scale, before it is rounded.
fn block_ratio(largest: Bits, global: Bits) -> Bits {
    return divide(largest, multiply(bits(6.0), global));
}

// What the code 1 stands for in a block.
fn nvfp4_step(largest: Bits, amax: Bits) -> Bits {
    let global = global_scale(amax);
    let scale = rounded_saturating(E4M3, block_ratio(largest, global));
    return select(multiply(scale, global), 0, amax == 0);
}

fn requantize(format: Format, x: Bits, step: Bits) -> Bits {
    return select(multiply(rounded_saturating(format, divide(x, step)), step), 0, step == 0);
}
