// Where a scale lies among those of a page.

// The token and the column of one group's scale. TensorRT-LLM interleaves those of four tokens.
fn scale_place(token: u32, group: u32, groups: u32, is_interleaved: bool) -> vec2u {
    let number = 4 * group + token % 4;
    let moved = vec2u(token - token % 4 + number / groups, number % groups);
    return select(vec2u(token, group), moved, is_interleaved);
}
