// A product with weights in a quantized format of `linear`.
// uses: slots

fn column_quad(first: u32) -> vec4f {
    var quad = vec4f();
    for (var at = 0u; at < min(args.depth - first, 4); at++) {
        let weight = weight_of(args.matrix, w_place.x, w_place.y, first + at);
        quad[at] = number(weight.code) * number(weight.scale) - weight.minimum;
    }
    return quad;
}
