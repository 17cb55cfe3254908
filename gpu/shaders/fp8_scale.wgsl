// The scales of `fp8_quantize`. An item is a cell.
// uses: exact, flat, items

struct Args {
    amax: Flat,
    scale: Flat,
    fp8_max: Bits,
    amax_limit: Bits,
    eps: Bits,
    min_scale: Bits,
    is_power_of_two: u32,
}

fn run_item(cell: u32) {
    let amax = max(min(read_code(element(args.amax, cell), 0), args.amax_limit), args.eps);
    let scale = max(divide(amax, args.fp8_max), args.min_scale);
    let stored = select(scale, power_of_two_from(scale), args.is_power_of_two != 0);
    write_code(element(args.scale, cell), 0, stored);
}
