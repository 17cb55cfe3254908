//! The kernels and the cases share these layouts with the reference, so each is pinned by literal bytes.

use rstest::rstest;

use super::WeightFormat::{self, Int4, Int8, Mxfp4, Mxfp8, Q4_0, Q4K, Q6K, Q8_0};
use super::quantizer::{Quantizer, ScaleRounding, tiled_index};
use super::{Packing, ggml};

/// A block with these bytes set, and zeros elsewhere.
fn block(format: WeightFormat, set: &[(usize, u8)]) -> ggml::Block {
    let mut bytes = vec![0; format.block().1];
    set.iter().for_each(|(at, byte)| bytes[*at] = *byte);
    let block = ggml::Block::read(format, &bytes);
    assert_eq!(block.write(format), bytes);
    block
}

#[test]
fn the_small_ggml_blocks() {
    let q8 = block(Q8_0, &[(1, 0x3C), (2, 0xFF), (33, 0x7F)]);
    assert_eq!((q8.d, q8.codes[0], q8.codes[1], q8.codes[31]), (1.0, 127, 128, 255));
    let q4 = block(Q4_0, &[(1, 0xC0), (3, 0xA5)]);
    assert_eq!((q4.d, q4.codes[1], q4.codes[17]), (-2.0, 5, 10));
}

#[test]
fn the_k_blocks_of_ggml() {
    let q4 = block(Q4K, &[(3, 0x38), (5, 0x83), (9, 0x47), (13, 0x96), (16 + 33, 0x2E)]);
    assert_eq!((q4.m, q4.scales[1], q4.minimums[1]), (0.5, 3, 7));
    assert_eq!((q4.scales[5], q4.minimums[5]), (32 + 6, 16 + 9));
    assert_eq!((q4.codes[65], q4.codes[97]), (14, 2));

    let q6 = block(Q6K, &[(64 + 34, 0x7B), (128 + 34, 0b1100_0100), (192 + 9, 0xFE), (209, 0x40)]);
    assert_eq!((q6.d, q6.scales[9]), (2.0, -2));
    assert_eq!((q6.codes[128 + 34], q6.codes[128 + 98]), (11 + 16, 7 + 48));
}

/// The place of entry (11, 21) in `w`, and of entry (11, 2) in `w_zero`.
#[rstest]
#[case(Packing::Plain, Int4, ([11, 10], 4), ([11, 2], 0))]
#[case(Packing::Gptq, Int4, ([2, 11], 20), ([2, 1], 12))]
#[case(Packing::GptqV2, Int8, ([5, 11], 8), ([2, 2], 24))]
#[case(Packing::Awq, Int4, ([21, 1], 20), ([2, 1], 20))]
#[case(Packing::CompressedTensors, Int4, ([11, 2], 20), ([1, 2], 12))]
fn packed_fields(
    #[case] packing: Packing,
    #[case] format: WeightFormat,
    #[case] code: ([usize; 2], usize),
    #[case] zero: ([usize; 2], usize),
) {
    let [codes, _, zeros] = packing.fields(format);
    assert_eq!((codes.place([11, 21]), zeros.place([11, 2])), (code, zero));
}

#[test]
fn a_tiled_scale() {
    assert_eq!(tiled_index([128 + 65, 6], 9), 512 * 4 + 16 + 4 * 2 + 2);
}

/// The largest magnitudes just below and at the point from which the scale doubles.
#[rstest]
#[case(Mxfp4, ScaleRounding::Floor, 7.9, 8.0)]
#[case(Mxfp4, ScaleRounding::Rceil, 6.0, 6.01)]
#[case(Mxfp4, ScaleRounding::Even, 6.99, 7.0)]
#[case(Mxfp4, ScaleRounding::Ceil, 4.0, 4.01)]
#[case(Mxfp8, ScaleRounding::Rceil, 448.0, 448.1)]
#[case(Mxfp8, ScaleRounding::Even, 495.9, 496.0)]
fn mx_scales(
    #[case] format: WeightFormat,
    #[case] rounding: ScaleRounding,
    #[case] below: f64,
    #[case] from: f64,
) {
    let quantizer = Quantizer { format, rounding, global_inv: 1.0 };
    assert_eq!([below, from].map(|amax| quantizer.scale_of(amax)), [1.0, 2.0]);
}
