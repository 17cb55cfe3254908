// One side of `kv_cache_write`. An item is 16 dims of one head of a token.
// uses: items, nvfp4, tensor

struct Args {
    rows: Tensor,
    slot_mapping: Tensor,
    // By page, token, head and dim.
    cache: Tensor,
    page_size: u32,
    heads: u32,
    width: u32,
    // The divisor of an FP8 cache, else 0.
    scale: Bits,
    // For NVFP4 along the dims, else 0.
    amax: Bits,
}

fn run_item(item: u32) {
    let blocks = div_ceil(args.width, NVFP4_BLOCK);
    let token = item / blocks / args.heads;
    let head = item / blocks % args.heads;
    let slot = read_int(args.slot_mapping, token);
    if slot < 0 {
        return;
    }
    let row = sub2(args.rows, token, head);
    let heads = sub2(args.cache, u32(slot) / args.page_size, u32(slot) % args.page_size);
    let cached = sub(heads, head);
    let start = item % blocks * NVFP4_BLOCK;
    let end = min(start + NVFP4_BLOCK, args.width);

    var largest = 0u;
    for (var dim = start; dim < end; dim++) {
        let x = read_bits(row, dim);
        let scaled = encode_saturating(cached.format, divide(x, args.scale));
        let code = select(encode(cached.format, x), scaled, args.scale != 0);
        write_code(cached, dim, code);
        largest = max(largest, magnitude(decode(cached.format, code)));
    }
    if args.amax != 0 {
        let step = nvfp4_step(largest, args.amax);
        for (var dim = start; dim < end; dim++) {
            write_bits(cached, dim, requantize(E2M1, read_bits(cached, dim), step));
        }
    }
}
