// Counts the slots of each expert, into zeros. An item is a slot.
// uses: flat, items

struct Args {
    ids: Flat,
    expert_map: Tensor,
    counts: Tensor,
    experts: u32,
}

fn run_item(slot: u32) {
    let expert = u32(read_int(element(args.ids, slot), 0));
    if expert < args.experts && read_int(args.expert_map, expert) >= 0 {
        add_word(address_of(args.counts, expert) / 4, 1u);
    }
}
