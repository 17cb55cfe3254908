// `weight_dequantize`. An item is an element of `y`.
// uses: items, weights

struct Args {
    w: Matrix,
    y: Tensor,
    depth: u32,
}

fn run_item(item: u32) {
    let row = item / args.depth;
    let column = item % args.depth;
    let weight = weight_of(args.w, 0, row, column);
    let product = multiply(weight.code, weight.scale);
    write_bits(sub(args.y, row), column, select(add(product, bits(-weight.minimum)), product, weight.minimum == 0.0));
}
