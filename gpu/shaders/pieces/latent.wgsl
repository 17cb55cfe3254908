// The rows of a latent cache: scaled codes, and then bf16 channels.
// uses: tensor

const F32_SCALE = 0u;
const E8M0_SCALE = 1u;
const E4M3_SCALE = 2u;

struct Packed {
    // Of the codes, the scales and the bf16 channels: row i has them at starts + i * pitches.
    starts: vec3u,
    pitches: vec3u,
    pages: Tensor,
    page_size: u32,
    coded: u32,
    group: u32,
    // 4 or 8.
    code_bits: u32,
    scale_kind: u32,
}

fn planes_of(cache: Packed, slot: u32) -> vec3u {
    let page = address_of(cache.pages, slot / cache.page_size);
    return page + cache.starts + slot % cache.page_size * cache.pitches;
}

fn scale_bytes(cache: Packed) -> u32 {
    return select(1u, 4u, cache.scale_kind == F32_SCALE);
}

// Of a coded channel.
fn scale_at(cache: Packed, planes: vec3u, channel: u32) -> Bits {
    let stored = load_unaligned(planes.y + channel / cache.group * scale_bytes(cache));
    let code = stored & 0xFF;
    let narrow = select(decode(E4M3, code), decode_e8m0(code), cache.scale_kind == E8M0_SCALE);
    return select(narrow, stored, cache.scale_kind == F32_SCALE);
}

// Four channels from a multiple of four on, before their scale.
fn unscaled_quad(cache: Packed, planes: vec3u, channel: u32) -> vec4u {
    if channel >= cache.coded {
        let address = planes.z + 2 * (channel - cache.coded);
        let pairs = vec2u(load_unaligned(address), load_unaligned(address + 4));
        return (pairs.xxyy << vec4u(16, 0, 16, 0)) & vec4u(0xFFFF0000);
    }
    var format = E4M3;
    if cache.code_bits == 4 {
        format = E2M1;
    }
    let stored = load_unaligned(planes.x + channel * cache.code_bits / 8);
    let shifts = vec4u(0, 1, 2, 3) * cache.code_bits;
    let codes = (vec4u(stored) >> shifts) & vec4u(2 * format.sign_bit - 1);
    return vec4u(
        decode(format, codes.x), decode(format, codes.y),
        decode(format, codes.z), decode(format, codes.w),
    );
}
