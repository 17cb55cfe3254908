// The largest magnitude in each cell of a matrix, into zeros. An item is a run of a cell's row.
// uses: flat, items

const RUN = 32u;

struct Args {
    x: Flat,
    amax: Tensor,
    columns: u32,
    cell_rows: u32,
    cell_columns: u32,
}

fn run_item(item: u32) {
    let runs = div_ceil(args.cell_columns, RUN);
    let cells = div_ceil(args.columns, args.cell_columns);
    let row = item / runs / cells;
    let cell = item / runs % cells;
    let start = cell * args.cell_columns + item % runs * RUN;
    let end = min(min(start + RUN, (cell + 1) * args.cell_columns), args.columns);
    var largest = 0u;
    for (var column = start; column < end; column++) {
        let size = magnitude(read_bits(element(args.x, row * args.columns + column), 0));
        largest = max(largest, select(size, 0, is_nan(size)));
    }
    raise_to(sub(args.amax, row / args.cell_rows), cell, largest);
}
