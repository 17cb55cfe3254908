// A tensor whose elements are numbered in row-major order, whatever its strides.
// uses: tensor

struct Flat {
    tensor: Tensor,
    // With the last axis first.
    shape: vec4u,
}

// To be read or written at index 0.
fn element(flat: Flat, index: u32) -> Tensor {
    let row = index / flat.shape.x;
    let plane = row / flat.shape.y;
    let volume = plane / flat.shape.z;
    let at = vec4u(index, row, plane, volume) - vec4u(row, plane, volume, 0) * flat.shape;
    return moved_to(flat.tensor, flat.tensor.address + dot(at, flat.tensor.strides));
}
