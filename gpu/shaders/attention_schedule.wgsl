// Turns the top score of each tile into the running maximum there, and votes on skipping the tile.
// A skipped tile lies below that maximum, so it cannot change it. A workgroup takes a block.
// uses: block, maths

struct Args {
    blocks: Tensor,
    tops: Tensor,
    votes: Tensor,
    group: u32,
    kv_tile: u32,
    kv_splits: u32,
    q_tile: u32,
    log_threshold: f32,
}

fn run_group(group: u32) {
    let block = read_block(args.blocks, group);
    if lane >= block.rows {
        return;
    }
    let row = own_row(block, args.group);
    let tops = sub2(args.tops, row.token, row.head);
    let votes = sub2(args.votes, row.token - row.query % args.q_tile, row.head);
    let tiles = div_ceil(block.keys, args.kv_tile);
    let split_tiles = div_ceil(tiles, args.kv_splits);
    var running = HIDDEN;
    for (var tile = 0u; tile < tiles; tile++) {
        running = select(running, HIDDEN, tile % split_tiles == 0);
        let order = read_code(tops, tile);
        let largest = select(number(of_rank(order)), HIDDEN, order == 0);
        if exists(votes) && (running == HIDDEN || largest >= running + args.log_threshold) {
            raise_to(votes, tile, 1);
        }
        running = max(running, largest);
        write_code(tops, tile, rank(bits(running)));
    }
}
