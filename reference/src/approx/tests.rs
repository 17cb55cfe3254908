use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rstest::rstest;

use super::{Approx, Budget, StepRounding, sum_error};
use crate::DType::{self, BF16, F16, F32, F64};
use crate::Precision;
use crate::precision::U32;

fn off_by(value: f64, bound: f64) -> Approx {
    Approx::new(value, Budget::systematic(bound))
}

#[rstest]
#[case::add(off_by(2.0, 0.5) + off_by(-3.0, 0.25), [-1.0, 0.75, 0.3125])]
#[case::sub(off_by(2.0, 0.5) - off_by(-3.0, 0.25), [5.0, 0.75, 0.3125])]
#[case::mul(off_by(2.0, 0.5) * off_by(-3.0, 0.25), [-6.0, 2.125, 2.515625])]
#[case::exact_factor(off_by(2.0, 0.5) * -4.0, [-8.0, 2.0, 4.0])]
#[case::square(off_by(-3.0, 0.25).square(), [9.0, 1.5, 2.25])]
#[case::exp(off_by(0.0, 0.5).exp(0.25), [1.0, 0.75, 0.3125])]
#[case::rsqrt(off_by(4.0, 1.0).rsqrt(0.0), [0.5, 0.0625, 0.00390625])]
#[case::sin(off_by(0.0, 0.5).sin_cos(0.0).0, [0.0, 0.625, 0.3125])]
#[case::cos(off_by(0.0, 0.5).sin_cos(0.0).1, [1.0, 0.125, 0.0625])]
#[case::sum(Approx::sum([off_by(1.0, 0.5); 4]), [4.0, 2.0, 1.0])]
#[case::dot(Approx::dot([(2.0, 3.0), (-1.0, 2.0)], 0.125), [4.0, 1.0, 1.0])]
#[case::mean(Approx::weighted_mean([(off_by(0.75, 0.25), 1.0), (off_by(0.25, 0.0), 5.0)].into_iter()), [2.0, 0.25, 0.0625])]
fn operators_carry_errors_forward(#[case] result: Approx, #[case] expected: [f64; 3]) {
    assert_eq!([result.value, result.bound, result.variance], expected);
}

#[rstest]
#[case::normal(BF16, -2.0, 1.0 / 128.0)]
#[case::zero(BF16, 0.0, 0.0)]
#[case::subnormal(F16, 1e-7, 2_f64.powi(-25))]
#[case::never_better_than_f32(F64, 1.0, U32)]
fn an_optional_rounding_keeps_the_value(#[case] dtype: DType, #[case] x: f64, #[case] bound: f64) {
    let kept = Approx::exact(x).kept_in(dtype);
    assert_eq!((kept.value, kept.bound), (x, bound));
}

/// Between 256 and 512, bf16 has steps of 2.
#[rstest]
#[case::absorbed(300.5, 0.4, 0.0)]
#[case::near_a_boundary(300.5, 0.6, 2.0)]
#[case::several_steps(300.5, 3.0, 4.0)]
fn a_defined_rounding_absorbs_a_small_error(
    #[case] x: f64,
    #[case] error: f64,
    #[case] bound: f64,
) {
    assert_eq!(off_by(x, error).rounded_to(BF16), off_by(300.0, bound));
    let element = off_by(x, error).finish_rounded(BF16);
    assert_eq!((element.value, element.bound), (300.0, bound as f32));
}

#[test]
fn any_kernel_may_skip_a_rounding_and_only_a_lenient_one_may_add_one() {
    let strict = Precision { intermediates: Some(F32), ..Precision::default() };
    let bounds = [Precision::default(), strict].map(|precision| {
        let rounding = StepRounding::new(BF16, &precision);
        let x = Approx::exact(300.5);
        [rounding.defined(x).bound, rounding.optional(x).bound]
    });
    assert_eq!(bounds, [[0.5, 1.0], [0.5, 0.0]]);
}

#[test]
fn finishing_adds_the_rounding_of_the_output() {
    assert_eq!(off_by(300.0, 0.5).finish(BF16).bound, 1.5_f32.next_up());
    // The error may carry the result past 512, where the steps double.
    assert_eq!(off_by(511.0, 2.0).finish(BF16).bound, 4_f32.next_up());
    assert_eq!(Approx::exact(0.0).finish(BF16).bound, 0.0);
    assert_eq!(off_by(f64::NEG_INFINITY, f64::NAN).finish(F32).bound, 0.0);
}

/// Runs `trial` on seeded numbers between -2 and 2. It returns the expected value and a kernel's.
///
/// No error may pass its bound, and their RMS may not pass sigma by more than the sample's noise. The
/// largest must reach `least_use` of its bound, so that a loose bound fails too.
fn check<const N: usize>(dtype: DType, least_use: f64, trial: impl Fn([f32; N]) -> (Approx, f32)) {
    const TRIALS: usize = 20_000;
    let mut random = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let mut largest = 0.0_f64;
    let mut squares = 0.0;
    for _ in 0..TRIALS {
        let inputs = [(); N].map(|()| (f64::from(random.next_u32()) / 2_f64.powi(30) - 2.0) as f32);
        let (expected, got) = trial(inputs);
        let expected = expected.finish(dtype);
        let error = (dtype.round(got.into()) - expected.value).abs();
        assert!(error <= expected.bound.into(), "{inputs:?} give {got}; expected {expected:?}");
        largest = largest.max(error / f64::from(expected.bound));
        squares += (error / f64::from(expected.sigma)).powi(2);
    }
    let rms = (squares / TRIALS as f64).sqrt();
    assert!(largest >= least_use && rms <= 1.1, "largest share {largest}, RMS {rms}");
}

/// A number that a kernel has rounded to `dtype`: as the reference has it, and as the kernel does.
fn stored(x: f32, dtype: DType) -> (Approx, f32) {
    (Approx::exact(x.into()).kept_in(dtype), dtype.round(x.into()) as f32)
}

#[rstest]
fn arithmetic_stays_within_its_bounds(#[values(F32, BF16, F16)] dtype: DType) {
    let round = |x: f32| dtype.round(x.into()) as f32;
    check(dtype, 0.4, |inputs| {
        let [a, b, c, d] = inputs.map(|x| stored(x, dtype));
        let expected = ((a.0 * b.0).kept_in(dtype) - c.0).kept_in(dtype) + d.0;
        (expected, round(round(a.1 * b.1) - c.1) + d.1)
    });
}

#[rstest]
fn functions_stay_within_their_bounds(#[values(F32, BF16, F16)] dtype: DType) {
    check(dtype, 0.15, |[x]| {
        let (x, got) = stored(4.0 * x, dtype);
        (x.exp(2.0 * U32), got.exp())
    });
    check(dtype, 0.15, |[x, y]| {
        let [x, y] = [x, y].map(|x| stored(x, dtype));
        let squares = Approx::sum([x.0.square().kept_in(F32), y.0.square().kept_in(F32)]);
        (squares.kept_in(F32).rsqrt(2.0 * U32), (x.1 * x.1 + y.1 * y.1).sqrt().recip())
    });
    check(dtype, 0.05, |[x]| {
        let (x, got) = stored(8.0 * x, dtype);
        (x.sin_cos(U32).0, got.sin())
    });
    check(dtype, 0.05, |[x]| {
        let (x, got) = stored(8.0 * x, dtype);
        (x.sin_cos(U32).1, got.cos())
    });
}

#[test]
fn sums_in_f32_stay_within_their_bounds() {
    fn dot(x: &[f32], share: f64) -> (Approx, f32) {
        let pairs = x.chunks(2).map(|pair| (pair[0], pair[1]));
        let got = pairs.clone().fold(0.0, |sum, (a, b)| sum + a * b);
        (Approx::dot(pairs.map(|(a, b)| (a.into(), b.into())), share), got)
    }
    check::<8>(F32, 0.3, |x| dot(&x, sum_error::worst_case(4)));
    // With terms of one sign, the running sum is as large as it can be.
    check::<256>(F32, 0.2, |x| dot(&x.map(f32::abs), sum_error::by_chance(128)));
    check::<256>(F32, 0.2, |x| dot(&x.map(f32::abs), sum_error::running(128)));
}

#[rstest]
fn a_softmax_mean_stays_within_its_bounds(#[values(BF16, F16)] dtype: DType) {
    check(F32, 0.5, |[a, b, c, x, y, z]| {
        let logits = [a, b, c].map(|logit| stored(logit, dtype));
        let weights = logits.map(|logit| logit.0.exp(2.0 * U32));
        let total: f64 = weights.iter().map(|weight| weight.value).sum();
        let terms = weights.into_iter().zip([x, y, z]);
        let mean =
            Approx::weighted_mean(terms.map(|(weight, x)| (weight * total.recip(), x.into())));

        let [a, b, c] = logits.map(|logit| logit.1.exp());
        let summing = Budget::systematic(sum_error::worst_case(6) * 2.0);
        (mean.with_error(summing), (a * x + b * y + c * z) / (a + b + c))
    });
}
