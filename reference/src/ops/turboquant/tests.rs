//! The published distortions, as mean squared errors of unit vectors.

use approx::assert_relative_eq;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rstest::rstest;

use super::codec::{length, quantize_key, quantize_value, rotate, rotated_key};
use crate::turboquant::{KeyFormat, Preset, codebook};

const WIDTH: usize = 128;

fn normal_vectors() -> impl Iterator<Item = Vec<f64>> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let mut uniform = move || (f64::from(random.next_u32()) + 0.5) / 2_f64.powi(32);
    let mut normal =
        move || (-2.0 * uniform().ln()).sqrt() * (std::f64::consts::TAU * uniform()).cos();
    (0..10_000).map(move |_| (0..WIDTH).map(|_| normal()).collect())
}

fn distortion(x: &[f64], decoded: impl IntoIterator<Item = f64>) -> f64 {
    x.iter().zip(decoded).map(|(a, b)| (a - b).powi(2)).sum::<f64>() / length(x).powi(2)
}

fn key_distortion(centroids: &[f32], key: &[f64], corrects: bool) -> f64 {
    let mut decoded =
        rotated_key(centroids, &quantize_key(centroids, key, 0.0).0, length(key), corrects);
    rotate(&mut decoded);
    distortion(key, decoded)
}

#[rstest]
#[case(1, [0.3634, 0.361, 0.401, 1.82])]
#[case(2, [0.1175, 0.116, 0.119, 1.43])]
#[case(3, [0.03455, 0.0340, 0.0338, 0.771])]
#[case(4, [0.00950, 0.00932, 0.00918, 0.233])]
fn keys(#[case] bits: usize, #[case] table: [f64; 4]) {
    let centroids = codebook(WIDTH, bits);
    let error = |x: f64| {
        centroids
            .iter()
            .map(|c| (x - f64::from(*c) * (WIDTH as f64).sqrt()).powi(2))
            .fold(f64::MAX, f64::min)
    };
    let density = |x: f64| (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt();
    let integral: f64 = (-8000..8000)
        .map(|step| f64::from(step) / 1000.0)
        .map(|x| error(x) * density(x) / 1000.0)
        .sum();
    let mean = |corrects| {
        normal_vectors().map(|key| key_distortion(&centroids, &key, corrects)).sum::<f64>() / 1e4
    };
    let ours = [integral, mean(false), mean(true), key_distortion(&centroids, &[1.0; WIDTH], true)];
    for (ours, published) in ours.into_iter().zip(table) {
        assert_relative_eq!(ours, published, max_relative = 0.02);
    }
    // The bounds of the paper.
    let least = 0.25_f64.powi(bits as i32);
    assert!((least..least * 3_f64.sqrt() * std::f64::consts::FRAC_PI_2).contains(&ours[1]));
}

#[rstest]
#[case(3, 0.0458)]
#[case(4, 0.00996)]
fn values(#[case] bits: usize, #[case] published: f64) {
    let of = |value: Vec<f64>| {
        let (codes, step, least) = quantize_value(bits, &value, 0.0);
        distortion(&value, codes.into_iter().map(|code| f64::from(code) * step + least))
    };
    assert_relative_eq!(
        normal_vectors().map(of).sum::<f64>() / 1e4,
        published,
        max_relative = 0.02
    );
}

#[test]
fn slots_have_their_published_sizes() {
    assert_eq!(Preset::ALL.map(|preset| preset.slot_bytes(256)), [388, 262, 230, 198]);
    assert_eq!(Preset::ALL.map(|preset| preset.slot_bytes(64)), [100, 70, 62, 54]);
}

#[rstest]
#[case(1000.0, 0x7E, 1.75)]
#[case(-1.0625, 0xF9, -1.125)]
#[case(1.0624, 0x78, 1.0)]
#[case(-1e-9, 0x80, -0.0)]
fn e4b15_clips_and_sends_ties_away_from_zero(#[case] x: f64, #[case] byte: u8, #[case] value: f64) {
    assert_eq!((KeyFormat::E4b15.encode(x), KeyFormat::E4b15.decode(byte)), (byte, value));
}
