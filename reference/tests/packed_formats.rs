//! A few literal bytes of each packed format, worked out by hand from its published layout.
//!
//! The back ends take their layouts and TurboQuant's centroids from the reference, so agreement with
//! them proves nothing about these. Never regenerate a byte here from our own encoder.

use kernproof_reference::{DType, Inputs, Memory, Operation, Scope};
use rstest::rstest;
use serde_json::{Value, json};

/// An input's name, type, shape and values.
type Input<'a> = (&'a str, DType, &'a [usize], &'a [f64]);

/// The values of one output.
fn eval(op: &str, params: &Value, inputs: &[Input], output: &str) -> Vec<f64> {
    let mut memory = Memory::default();
    let mut add = |(_, dtype, shape, values): &Input| memory.add_values(*dtype, shape, values);
    let views = Vec::from_iter(inputs.iter().map(|input| add(input).unwrap()));
    let inputs = Inputs::new(&memory, inputs.iter().map(|input| input.0).zip(&views)).unwrap();
    let params = params.as_object().unwrap();
    let outputs = Operation::named(op).unwrap().expect(params, &inputs, &Scope::default()).unwrap();
    let output = outputs.iter().find(|expected| expected.name == output).unwrap();
    output.elements.iter().map(|element| element.value).collect()
}

fn numbers(bytes: &[u8]) -> Vec<f64> {
    bytes.iter().map(|byte| f64::from(*byte)).collect()
}

/// The f32 scales 1, 0.5 and 21 / 448.
const ONE: [u8; 4] = [0x00, 0x00, 0x80, 0x3F];
const HALF: [u8; 4] = [0x00, 0x00, 0x00, 0x3F];
const THREE_64THS: [u8; 4] = [0x00, 0x00, 0x40, 0x3D];

/// A page of two rows. Row 0 is zero, and row 1 has the listed channels. Unlisted bytes are 0.
#[rstest]
#[case("v32_fp8", 576, &[(0, 224.0), (1, -0.5), (384, 21.0), (575, 1.5)], 1312, vec![
    (512, ONE.repeat(4)),
    (656, vec![0x7E, 0xB8]),
    (1040, vec![0x7E]),
    (1168, [HALF, ONE, ONE, THREE_64THS].concat()),
    (1310, vec![0xC0, 0x3F]),
])]
#[case("glm_fp8", 512, &[(0, 224.0), (1, -0.5), (384, 21.0)], 1056, vec![
    (512, ONE.repeat(4)),
    (528, vec![0x7E, 0xB8]),
    (912, vec![0x7E]),
    (1040, [HALF, ONE, ONE, THREE_64THS].concat()),
])]
#[case("v4_fp8", 512, &[(0, 224.0), (1, -0.5), (384, 20.0), (511, 1.5)], 1728, vec![
    (576, vec![0x7E, 0xB8]),
    (960, vec![0x7A]),
    (1150, vec![0xC0, 0x3F]),
    (1152, vec![0x7F; 7]),
    (1160, vec![0x7E, 0x7F, 0x7F, 0x7F, 0x7F, 0x7F, 0x7B]),
])]
#[case("v41_fp8", 512, &[(0, 224.0), (1, -0.5), (384, 20.0)], 1056, vec![
    (512, vec![0x69; 16]),
    (528, vec![0x7E, 0xB8]),
    (912, vec![0x7A]),
    (1040, [&[0x7E][..], &[0x69; 11], &[0x7B], &[0x69; 3]].concat()),
])]
#[case("v41_fp4", 512, &[(0, 3.0), (1, -0.5), (385, 12.0)], 576, vec![
    (256, vec![0x01; 32]),
    (288, vec![0xA7]),
    (480, vec![0x70]),
    (544, [&[0x30][..], &[0x01; 23], &[0x40], &[0x01; 7]].concat()),
])]
#[case("index_fp8", 128, &[(0, 224.0), (1, -0.5)], 264, vec![
    (128, vec![0x7E, 0xB8]),
    (256, [ONE, HALF].concat()),
])]
fn a_page_of_each_latent_format(
    #[case] format: &str,
    #[case] width: usize,
    #[case] channels: &[(usize, f64)],
    #[case] page_bytes: usize,
    #[case] listed: Vec<(usize, Vec<u8>)>,
) {
    let mut rows = vec![0.0; 2 * width];
    channels.iter().for_each(|(channel, value)| rows[width + channel] = *value);
    let mut page = vec![0; page_bytes];
    listed.iter().for_each(|(at, bytes)| page[*at..at + bytes.len()].copy_from_slice(bytes));
    let page = numbers(&page);

    let params = json!({"format": format, "page_size": 2});
    let unpacked = ("rows", DType::F32, &[2, width][..], &rows[..]);
    assert_eq!(eval("mla_cache_encode", &params, &[unpacked], "cache"), page);
    let packed = ("cache", DType::U8, &[1, page_bytes][..], &page[..]);
    assert_eq!(eval("mla_cache_decode", &params, &[packed], "rows"), rows);
}

const FP8_KEY: [f64; 8] = [1.0, -2.0, 0.5, 448.0, 0.0, 1.75, -0.25, 1.0 / 512.0];
/// Its length is 5, and it rotates to [1.8, 1.4, 1, 0.6, 0.2, -0.2, -0.6, -1] standard deviations.
const CODEBOOK_KEY: [f64; 8] = [2.0, 1.0, 2.0, 0.0, 4.0, 0.0, 0.0, 0.0];

/// The value's codes are 0, the largest, and then 1 to 6. Its step is 0.5, and its minimum -1.
#[rstest]
#[case("k8v4", "e4m3", FP8_KEY, 6.5, &[
    0x38, 0xC0, 0x30, 0x7E, 0x00, 0x3E, 0xA8, 0x01, 0xF0, 0x21, 0x43, 0x65, 0x00, 0x38, 0x00, 0xBC,
])]
#[case("k8v4", "e4b15", FP8_KEY, 6.5, &[
    0x78, 0xFE, 0x70, 0x7E, 0x00, 0x7E, 0xE8, 0x30, 0xF0, 0x21, 0x43, 0x65, 0x00, 0x38, 0x00, 0xBC,
])]
#[case("4bit_nc", "e4m3", CODEBOOK_KEY, 6.5, &[
    0xCD, 0xAB, 0x78, 0x45, 0x00, 0x45, 0xF0, 0x21, 0x43, 0x65, 0x00, 0x38, 0x00, 0xBC,
])]
#[case("k3v4_nc", "e4m3", CODEBOOK_KEY, 6.5, &[
    0x77, 0xCB, 0x49, 0x00, 0x45, 0xF0, 0x21, 0x43, 0x65, 0x00, 0x38, 0x00, 0xBC, 0x00,
])]
#[case("3bit_nc", "e4m3", CODEBOOK_KEY, 2.5, &[
    0x77, 0xCB, 0x49, 0x00, 0x45, 0x78, 0x34, 0xD6, 0x00, 0x38, 0x00, 0xBC,
])]
fn a_slot_of_each_turboquant_preset(
    #[case] preset: &str,
    #[case] key_format: &str,
    #[case] key: [f64; 8],
    #[case] largest_value: f64,
    #[case] slot: &[u8],
) {
    let value = [-1.0, largest_value, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0];
    let slot = numbers(slot);
    let mut params =
        json!({"preset": format!("turboquant_{preset}"), "key_fp8_format": key_format});
    let inputs: [Input; 2] =
        [("key", DType::F32, &[1, 1, 8], &key), ("value", DType::F32, &[1, 1, 8], &value)];
    assert_eq!(eval("turboquant_encode", &params, &inputs, "slots"), slot);

    params["head_size"] = 8.into();
    let packed = ("slots", DType::U8, &[1, 1, slot.len()][..], &slot[..]);
    assert_eq!(eval("turboquant_decode", &params, &[packed], "value"), value);
}

/// The positive half, as vLLM 0.35.0 computes it.
#[rstest]
#[case("turboquant_3bit_nc", 64, &[0.03062295, 0.094455689, 0.16789751, 0.2687937])]
#[case("turboquant_4bit_nc", 128, &[
    0.011351509, 0.034306858, 0.058060531, 0.08330144, 0.11103853, 0.1430019, 0.18282662, 0.2413817,
])]
fn the_centroids_of_turboquant(#[case] preset: &str, #[case] width: usize, #[case] half: &[f64]) {
    let zeros = vec![0.0; width];
    let shape = [1, 1, width];
    let inputs = ["key", "value"].map(|name| (name, DType::F32, &shape[..], &zeros[..]));
    let ours = eval("turboquant_encode", &json!({"preset": preset}), &inputs, "centroids");
    let theirs = Vec::from_iter(half.iter().rev().map(|x| -x).chain(half.iter().copied()));
    approx::assert_relative_eq!(ours[..], theirs[..], max_relative = 2e-7);
}

/// One, a negative value, the largest value and the least positive one.
#[rstest]
#[case("e4m3fn", &[1.0, -2.5, 448.0, 2_f64.powi(-9)], &[0x38, 0xC2, 0x7E, 0x01])]
#[case("e4m3fnuz", &[1.0, -2.5, 240.0, 2_f64.powi(-10)], &[0x40, 0xCA, 0x7F, 0x01])]
#[case("e5m2", &[1.0, -2.5, 57344.0, 2_f64.powi(-16)], &[0x3C, 0xC1, 0x7B, 0x01])]
#[case("e5m2fnuz", &[1.0, -2.5, 57344.0, 2_f64.powi(-17)], &[0x40, 0xC5, 0x7F, 0x01])]
#[case("e2m1", &[1.0, -3.0, 6.0, 0.5], &[0x2, 0xD, 0x7, 0x1])]
#[case("e8m0", &[1.0, 2_f64.powi(127), 2_f64.powi(-127)], &[0x7F, 0xFE, 0x00])]
fn the_codes_of_each_small_format(#[case] format: &str, #[case] x: &[f64], #[case] codes: &[u8]) {
    let codes = numbers(codes);
    let encode = json!({"format": format});
    assert_eq!(eval("cast", &encode, &[("x", DType::F32, &[x.len()], x)], "codes"), codes);
    let decode = json!({"format": format, "direction": "decode"});
    assert_eq!(eval("cast", &decode, &[("codes", DType::U8, &[x.len()], &codes)], "y"), x);
}

#[test]
fn nvfp4_has_an_e4m3_scale_for_16_codes() {
    let mut x = [0.0; 17];
    let mut y = [0.0; 17];
    // Under the scale 2, these are 6, two ties that go to the even code, and two in between.
    x[..5].copy_from_slice(&[12.0, 5.0, 7.0, -1.4, 0.4]);
    y[..5].copy_from_slice(&[12.0, 4.0, 8.0, -1.0, 0.0]);
    // 6.6 / 6 rounds to 1.125.
    x[16] = 6.6;
    y[16] = 6.75;
    let params = json!({"global_amax": 2688});
    let output = |name| eval("nvfp4_qdq", &params, &[("x", DType::F32, &[17], &x)], name);
    assert_eq!(output("block_scales"), [2.0, 1.125]);
    assert_eq!(output("y"), y);
}

#[test]
fn block_scales_lie_in_row_major_order() {
    let x = [448.0, 1.0, 896.0, 2.0, 3.0, 4.0, 224.0, 5.0, 112.0];
    let params = json!({"granularity": "block", "block_shape": [2, 2]});
    let output = |name| eval("fp8_quantize", &params, &[("x", DType::F32, &[3, 3], &x)], name);
    assert_eq!(output("scale"), [1.0, 2.0, 0.5, 0.25]);
    assert_eq!(output("q"), [448.0, 1.0, 448.0, 2.0, 3.0, 2.0, 448.0, 10.0, 448.0]);

    // Token 0 reads the first block of columns, and token 1 the second.
    let inputs: [Input; 4] = [
        ("a", DType::E4M3, &[2, 3], &[1.0, 0.0, 0.0, 0.0, 0.0, 1.0]),
        ("a_scale", DType::F32, &[2, 2], &[1.0, 10.0, 100.0, 1000.0]),
        ("w", DType::E4M3, &[3, 3], &[1.0; 9]),
        ("w_scale", DType::F32, &[2, 2], &[1.0, 2.0, 3.0, 4.0]),
    ];
    let y = eval("fp8_block_gemm", &json!({"block_shape": [2, 2]}), &inputs, "y");
    assert_eq!(y, [1.0, 1.0, 3.0, 2000.0, 2000.0, 4000.0]);
}
