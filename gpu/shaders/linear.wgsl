// A product with weights that are floats, or FP8 with block scales.
// uses: slots

fn as_weights(x: vec4f) -> vec4f {
    let format = args.weight_format;
    return vec4f(
        narrowed(format, x.x), narrowed(format, x.y), narrowed(format, x.z), narrowed(format, x.w),
    );
}

// Four bits of a code times a 16-bit scale are exact in f32, so a weight is rounded once.
fn column_quad(first: u32) -> vec4f {
    let scales = as_weights(scales_from(sub2(args.w_scale, w_place.x, w_place.y / args.block_rows), first));
    return as_weights(read_quad(sub2(args.w, w_place.x, w_place.y), first, args.depth) * scales);
}
