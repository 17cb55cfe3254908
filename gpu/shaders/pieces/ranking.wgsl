// Whether one entry goes before another. Of equal ones, the lower index does, unless all stay.
fn beats(order: u32, index: u32, other_order: u32, other_index: u32, keeps_ties: bool) -> bool {
    return (order > other_order) | ((order == other_order) & (index < other_index) & !keeps_ties);
}
