// `attention`, without the features that change its weights.
// uses: dense

struct Args {
    walk: Walk,
    dense: Dense,
}

fn weigh(first_key: u32, columns: u32) {
    absorb(columns, score_row(first_key, columns));
}
