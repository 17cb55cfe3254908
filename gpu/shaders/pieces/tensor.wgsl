// Strided tensors of any type. All memory is one range of words, addressed in bytes.
// uses: codec

// An absent tensor reads as zeros, and ignores writes.
struct Tensor {
    strides: vec4u,
    address: u32,
    // The bits of an element, or of its first word.
    mask: u32,
    // From an element's first word to its last.
    last_word: u32,
    @align(16) format: Format,
}

fn exists(tensor: Tensor) -> bool {
    return tensor.mask != 0;
}

fn address_of(tensor: Tensor, index: u32) -> u32 {
    return tensor.address + index * tensor.strides.x;
}

// Fixes the first index.
fn sub(tensor: Tensor, index: u32) -> Tensor {
    let strides = vec4u(tensor.strides.yzw, 0);
    return Tensor(strides, address_of(tensor, index), tensor.mask, tensor.last_word, tensor.format);
}

fn sub2(tensor: Tensor, first: u32, second: u32) -> Tensor {
    return sub(sub(tensor, first), second);
}

fn moved_to(tensor: Tensor, address: u32) -> Tensor {
    return Tensor(tensor.strides, address, tensor.mask, tensor.last_word, tensor.format);
}

// The four bytes from any address on.
fn load_unaligned(address: u32) -> u32 {
    let shift = address % 4 * 8;
    return (load_word(address / 4) >> shift) | (load_word((address + 3) / 4) << (31 - shift) << 1);
}

// Changes the bits under a mask within one word, while others may change the rest of it.
fn store_field(address: u32, mask: u32, value: u32) {
    let shift = address % 4 * 8;
    xor_word(address / 4, (load_word(address / 4) ^ (value << shift)) & (mask << shift));
}

fn store_bytes(address: u32, count: u32, value: u32) {
    for (var byte = 0u; byte < count; byte++) {
        store_field(address + byte, 0xFF, value >> (8 * byte));
    }
}

fn read_code(tensor: Tensor, index: u32) -> u32 {
    let address = address_of(tensor, index);
    return (load_word(address / 4) >> (address % 4 * 8)) & tensor.mask;
}

fn read_bits(tensor: Tensor, index: u32) -> Bits {
    return decode(tensor.format, read_code(tensor, index));
}

fn read(tensor: Tensor, index: u32) -> f32 {
    return number(read_bits(tensor, index));
}

// Four neighbours in a row of `width`, with zeros past its end.
fn read_quad(row: Tensor, first: u32, width: u32) -> vec4f {
    let wanted = first + vec4u(0, 1, 2, 3);
    let at = min(wanted, vec4u(width - 1));
    let quad = vec4f(read(row, at.x), read(row, at.y), read(row, at.z), read(row, at.w));
    return select(vec4f(), quad, wanted < vec4u(width));
}

// An i64 saturates.
fn read_int(tensor: Tensor, index: u32) -> i32 {
    let word = address_of(tensor, index) / 4;
    let low = bitcast<i32>(load_word(word) & tensor.mask);
    let high = bitcast<i32>(load_word(word + tensor.last_word));
    let fits = (tensor.last_word == 0) | (high == (low >> 31));
    return select((high >> 31) ^ 0x7FFFFFFF, low, fits);
}

// A negative one is 0.
fn read_count(tensor: Tensor, index: u32) -> u32 {
    return u32(max(read_int(tensor, index), 0));
}

fn write_code(tensor: Tensor, index: u32, code: u32) {
    store_field(address_of(tensor, index), tensor.mask, code);
}

fn write_bits(tensor: Tensor, index: u32, x: Bits) {
    write_code(tensor, index, encode(tensor.format, x));
}

fn write(tensor: Tensor, index: u32, x: f32) {
    write_bits(tensor, index, bits(x));
}

fn write_int(tensor: Tensor, index: u32, x: i32) {
    write_code(tensor, index, bitcast<u32>(x));
}

// For tensors of whole words.
fn raise_to(tensor: Tensor, index: u32, code: u32) {
    max_word(address_of(tensor, index) / 4, code);
}
