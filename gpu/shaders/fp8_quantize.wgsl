// The codes of `fp8_quantize`. An item is an element.
// uses: exact, items, tensor

struct Args {
    x: Tensor,
    scale: Tensor,
    q: Tensor,
    format: Format,
    columns: u32,
    cell_rows: u32,
    cell_columns: u32,
    fp8_max: Bits,
    by_reciprocal: u32,
}

fn run_item(item: u32) {
    let row = item / args.columns;
    let column = item % args.columns;
    let x = read_bits(sub(args.x, row), column);
    let scale = read_code(sub(args.scale, row / args.cell_rows), column / args.cell_columns);
    let by_reciprocal = args.by_reciprocal != 0;
    let quotient = divide(select(x, ONE, by_reciprocal), scale);
    let ratio = select(quotient, multiply(x, quotient), by_reciprocal);
    let scaled = select(ratio, 0, magnitude(scale) == 0);
    let size = min(magnitude(scaled), args.fp8_max);
    let clamped = select(size | (scaled & SIGN), NAN, is_nan(scaled));
    write_bits(sub(args.q, row), column, rounded(args.format, clamped));
}
