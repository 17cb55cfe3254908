// NVFP4 on runs of up to 16 cached keys or values, in place or into a copy. An item is a block.
// uses: items, kv_cache, nvfp4

struct Args {
    stored: Cache,
    quantized: Cache,
    // For each run: its sequence, its first key, its length, and whether it is only copied.
    runs: Tensor,
    heads: u32,
    width: u32,
    amax: Bits,
    // Blocks run along the keys, not along the dims.
    is_across_keys: u32,
}

fn run_item(item: u32) {
    let padded = div_ceil(args.width, NVFP4_BLOCK) * NVFP4_BLOCK;
    let run = sub(args.runs, item / padded / args.heads);
    let head = item / padded % args.heads;
    let sequence = read_code(run, 0);
    let keys = read_code(run, 2);

    // Each pair is a key of the run and a dim.
    let across = item % padded;
    let is_across_keys = args.is_across_keys != 0;
    let key = across % NVFP4_BLOCK;
    let first = select(vec2u(key, across - key), vec2u(0, across), is_across_keys);
    let stride = select(vec2u(0, 1), vec2u(1, 0), is_across_keys);
    if first.x >= keys || first.y >= args.width {
        return;
    }
    let count = select(min(args.width - first.y, NVFP4_BLOCK), keys, is_across_keys);
    let origin = first + vec2u(read_code(run, 1), 0);

    var block: array<Bits, NVFP4_BLOCK>;
    var largest = 0u;
    for (var at = 0u; at < count; at++) {
        let place = origin + at * stride;
        block[at] = read_bits(cached_row(args.stored, sequence, place.x, head), place.y);
        largest = max(largest, magnitude(block[at]));
    }
    let step = nvfp4_step(largest, args.amax);
    let is_copied = read_code(run, 3) != 0;
    for (var at = 0u; at < count; at++) {
        let place = origin + at * stride;
        let x = select(requantize(E2M1, block[at], step), block[at], is_copied);
        write_bits(cached_row(args.quantized, sequence, place.x, head), place.y, x);
    }
}
