// Which state a sequence starts from, and where its states go. It is all read on the device, so that a
// graph can be replayed with other slots.
#pragma once
#include "tensor.cuh"

struct Sequence {
    int start, length;
    // It has nothing to do: it is padding, or is empty and lies in a pool.
    bool is_idle;
    // The entry of `from` that it starts from, and that of `to` which takes its last state. -1 is none.
    long long source, target;
    int accepted;
};

// -1 is padding.
__device__ inline long long slot_in(const States& states, int sequence, int column) {
    const long long slot = load_index(states.slots, sequence, column);
    return slot < 0 || slot == states.null_slot ? -1 : slot;
}

__device__ inline Sequence sequence_of(const States& states, int number) {
    const auto [start, length] = sequence_rows(states.offsets, number, states.tokens);
    if (!states.slots.data) return {start, length, false, states.from.data ? number : -1, number, 1};
    const int accepted = states.accepted.data ? load_index(states.accepted, number) : 1;
    // The count of a sequence that is padding may be anything.
    const long long slot = slot_in(states, number, max(min(accepted, states.columns) - 1, 0));
    const Tensor& flags = states.continues;
    const bool is_fresh = flags.data && (flags.dtype == U8 ? *address(flags, number) : load_index(flags, number)) == 0;
    return {start, length, slot < 0 || length == 0, is_fresh ? -1 : slot, states.columns ? -1 : slot, accepted};
}

// The last sequence whose `key`, a rising function of its number and its first token, is at most `wanted`.
template <typename Key>
__device__ inline int find_sequence(const States& states, int wanted, Key key) {
    int low = 0;
    for (int high = states.sequences; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (key(middle, int(load_index(states.offsets, middle))) <= wanted) low = middle;
        else high = middle;
    }
    return low;
}
