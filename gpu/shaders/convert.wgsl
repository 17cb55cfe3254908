// Copies a tensor into another, which may differ in strides and format: also `cast`.
// uses: flat, items

const VERBATIM = 0u;
const FROM_E8M0 = 2u;
const TO_E8M0 = 3u;

struct Args {
    input: Flat,
    output: Flat,
    conversion: u32,
    saturates: u32,
}

fn run_item(item: u32) {
    let code = read_code(element(args.input, item), 0);
    let decoded = decode(args.input.tensor.format, code);
    let x = select(decoded, decode_e8m0(code), args.conversion == FROM_E8M0);
    let format = args.output.tensor.format;
    var converted = select(encode(format, x), encode_saturating(format, x), args.saturates != 0);
    converted = select(converted, encode_e8m0(x, args.saturates != 0), args.conversion == TO_E8M0);
    write_code(element(args.output, item), 0, select(converted, code, args.conversion == VERBATIM));
}
