// Lists the slots of each expert in order, over padding. A workgroup takes an expert.
// uses: flat, lanes

struct Args {
    ids: Flat,
    expert_map: Tensor,
    counts: Tensor,
    sorted_ids: Tensor,
    expert_ids: Tensor,
    num_padded: Tensor,
    slots: u32,
    experts: u32,
    block_size: u32,
}

fn is_of(expert: u32, slot: u32) -> bool {
    return read_int(element(args.ids, slot), 0) == i32(expert);
}

fn run_group(expert: u32) {
    var earlier = 0u;
    for (var other = lane; other < expert; other += LANES) {
        earlier += div_ceil(read_code(args.counts, other), args.block_size);
    }
    let first_block = count_lanes(earlier).total;
    let blocks = div_ceil(read_code(args.counts, expert), args.block_size);
    let local = select(i32(expert), read_int(args.expert_map, expert), exists(args.expert_map));
    for (var block = lane; block < blocks; block += LANES) {
        write_int(args.expert_ids, first_block + block, local);
    }
    if expert == args.experts - 1 && lane == 0 {
        write_code(args.num_padded, 0, (first_block + blocks) * args.block_size);
    }

    let share = lane_share(0, select(0, args.slots, blocks > 0));
    var found = 0u;
    for (var slot = share.x; slot < share.y; slot++) {
        found += u32(is_of(expert, slot));
    }
    var place = first_block * args.block_size + count_lanes(found).before;
    for (var slot = share.x; slot < share.y; slot++) {
        if is_of(expert, slot) {
            write_code(args.sorted_ids, place, slot);
            place++;
        }
    }
}
