// Multiplies rows by the normalised Hadamard matrix, in butterflies. A workgroup takes a row.
// uses: tensor

const MAX_WIDTH = 4096u;

struct Args {
    x: Tensor,
    out: Tensor,
    heads: u32,
    width: u32,
    scale: f32,
}

var<workgroup> row: array<f32, MAX_WIDTH>;

fn run_group(group: u32) {
    let token = group / args.heads;
    let head = group % args.heads;
    for (var dim = lane; dim < args.width; dim += LANES) {
        row[dim] = read(sub2(args.x, token, head), dim);
    }
    for (var gap = 1u; gap < args.width; gap *= 2) {
        workgroupBarrier();
        for (var pair = lane; pair < args.width / 2; pair += LANES) {
            let low = 2 * pair - (pair & (gap - 1));
            let a = row[low];
            let b = row[low + gap];
            row[low] = a + b;
            row[low + gap] = a - b;
        }
    }
    workgroupBarrier();
    for (var dim = lane; dim < args.width; dim += LANES) {
        write(sub2(args.out, token, head), dim, row[dim] * args.scale);
    }
}
