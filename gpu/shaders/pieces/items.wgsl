// For kernels with an invocation for each item. They define `run_item`.

fn run_group(group: u32) {
    let item = group * LANES + lane;
    if item < launch.items {
        run_item(item);
    }
}
