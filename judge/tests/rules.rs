//! The pass rule, on calls that are small enough to work out by hand.

use kernproof_judge::{Array, Check, DType, Evidence, Params, rms_threshold};
use kernproof_reference::{Expected, Inputs, Memory, Operation, Returned, Scope, View};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rstest::rstest;

fn f32s<'a>(shape: &[usize], values: &'a [f32]) -> Array<'a> {
    Array::new(DType::F32, shape, bytemuck::cast_slice(values)).unwrap()
}

/// A query of zeros, two keys, and values whose means are 2 and 20.
fn mean_of_two() -> Check<'static> {
    Check::new("attention")
        .unwrap()
        .input("q", f32s(&[1, 1, 2], &[0.0; 2]))
        .input("k", f32s(&[2, 1, 2], &[1.0; 4]))
        .input("v", f32s(&[2, 1, 2], &[1.0, 10.0, 3.0, 30.0]))
}

#[rstest]
#[case([2.0, 20.0], "pass")]
#[case([2.0, 20.2], "1 of 2 elements are outside their budget")]
#[case([f32::NAN, 20.0], "1 of them NaN, infinite or never written")]
#[case([2.0, f32::INFINITY], "1 of them NaN, infinite or never written")]
fn an_element_is_held_to_its_bound(#[case] out: [f32; 2], #[case] text: &str) {
    let verdict = mean_of_two().output("out", f32s(&[1, 1, 2], &out)).judge().unwrap();
    assert_eq!(verdict.is_ok(), text == "pass");
    assert!(verdict.to_string().contains(text), "{verdict}");
}

#[test]
fn a_required_output_must_be_there_in_its_shape_and_in_a_type_at_least_as_fine() {
    let text = |check: Check| check.judge().unwrap().to_string();
    assert_eq!(text(mean_of_two()), "`out` is missing");
    let flat = mean_of_two().output("out", f32s(&[2], &[2.0, 20.0]));
    assert_eq!(text(flat), "`out` has shape [2]; expected [1, 1, 2]");
    let narrow = Array::new(DType::BF16, &[1, 1, 2], &[0x00, 0x40, 0xA0, 0x41]).unwrap();
    assert_eq!(
        text(mean_of_two().output("out", narrow)),
        "`out` has type bf16; expected f32 or wider"
    );
    let wide = Array::new(DType::F64, &[1, 1, 2], bytemuck::cast_slice(&[2.0_f64, 20.0])).unwrap();
    assert!(text(mean_of_two().output("out", wide)).starts_with("pass\nsmallest error caught: 0."));
}

#[test]
fn an_optional_output_is_judged_if_it_is_there_and_a_confusion_is_named() {
    let check = mean_of_two().output("out", f32s(&[1, 1, 2], &[2.0, 20.0]));
    let verdict = check.output("lse", f32s(&[1, 1], &[1.0])).judge().unwrap();
    assert_eq!(verdict.causes(), ["lse-base-2"]);
}

#[test]
fn strides_are_followed() {
    let transposed = bytemuck::cast_slice(&[1.0_f32, 3.0, 10.0, 30.0]);
    let v = Array::strided(DType::F32, &[2, 1, 2], &[1, 0, 2], transposed).unwrap();
    let padded = bytemuck::cast_slice(&[2.0_f32, f32::NAN, f32::NAN, 20.0]);
    let out = Array::strided(DType::F32, &[1, 1, 2], &[0, 0, 3], padded).unwrap();
    assert!(mean_of_two().input("v", v).output("out", out).judge().unwrap().is_ok());
}

#[test]
fn a_call_that_is_not_valid_is_an_error_and_no_verdict() {
    let error = |check: Check| check.judge().unwrap_err().to_string();
    assert!(error(mean_of_two().output("outs", f32s(&[1], &[0.0]))).contains("did you mean `out`"));
    assert!(error(mean_of_two().param("casual", true)).contains("did you mean `causal`"));
    assert!(error(Check::new("split_plan").unwrap()).contains("operation with tensors"));
    assert!(Array::strided(DType::F32, &[2, 2], &[4, 1], &[0; 20]).is_err());
    assert!(Array::new(DType::F32, &[usize::MAX, 2], &[]).is_err());
}

#[rstest]
#[case(0x80, -0.0, true)]
#[case(0x80, 0.0, false)]
#[case(0x7F, -f32::NAN, true)]
#[case(0x38, 1.000_000_1, false)]
fn an_exact_output_keeps_the_sign_of_zero_but_not_of_nan(
    #[case] code: u8,
    #[case] value: f32,
    #[case] is_ok: bool,
) {
    let (codes, values) = ([code], [value]);
    let check = Check::new("cast").unwrap().param("format", "e4m3fn").param("direction", "decode");
    let check = check.input("codes", Array::new(DType::U8, &[1], &codes).unwrap());
    assert_eq!(check.output("y", f32s(&[1], &values)).judge().unwrap().is_ok(), is_ok);
}

#[rstest]
#[case([5.0, f32::NAN], "pass")]
#[case([5.0, -f32::NAN], "pass")]
#[case([5.0, 0.0], "at `k_cache`[0, 1, 0, 0], which the call does not address")]
#[case([4.0, f32::NAN], "1 of 1 elements differ")]
fn a_tensor_that_is_written_in_place_changes_only_where_it_is_addressed(
    #[case] after: [f32; 2],
    #[case] text: &str,
) {
    let pool = [1, 2, 1, 1];
    let check = Check::new("kv_cache_write")
        .unwrap()
        .input("k", f32s(&[1, 1, 1], &[5.0]))
        .input("v", f32s(&[1, 1, 1], &[6.0]))
        .input("slot_mapping", Array::new(DType::I64, &[1], &[0; 8]).unwrap())
        .input("k_cache", f32s(&pool, &[0.0, f32::NAN]))
        .input("v_cache", f32s(&pool, &[0.0, 0.0]))
        .output("k_cache", f32s(&pool, &after))
        .output("v_cache", f32s(&pool, &[6.0, 0.0]));
    let verdict = check.judge().unwrap().to_string();
    assert!(verdict.contains(text), "{verdict}");
}

/// A call of attention in bf16, whose output can be set to any multiple of its sigmas.
struct Noisy {
    memory: Memory,
    views: [View; 3],
}

impl Noisy {
    fn new(values: &[f64]) -> Self {
        let mut memory = Memory::default();
        let mut parts = values.chunks(values.len() / 3);
        let mut next = || memory.add_values(DType::BF16, &[32, 1, 16], parts.next().unwrap());
        let views = [(); 3].map(|()| next().unwrap());
        Self { memory, views }
    }

    fn inputs(&self) -> Inputs<'_> {
        Inputs::new(&self.memory, ["q", "k", "v"].into_iter().zip(&self.views)).unwrap()
    }

    fn expected(&self) -> Vec<Expected> {
        let op = Operation::named("attention").unwrap();
        op.expect(&Params::new(), &self.inputs(), &Scope::default()).unwrap()
    }

    /// Whether this output passes, and how many of its elements are outside their bounds.
    fn judge(&self, expected: &[Expected], out: &[f64]) -> (bool, usize) {
        let mut memory = Memory::default();
        let view = memory.add_values(DType::F64, &[32, 1, 16], out).unwrap();
        let returned = Returned::from([("out", memory.tensor(&view).unwrap())]);
        let op = Operation::named("attention").unwrap();
        let evidence = Evidence::new(op, &Params::new(), self.inputs(), returned).unwrap();
        let verdict = evidence.judge(expected);
        (verdict.is_ok(), verdict.outputs[0].outside)
    }
}

fn values() -> impl Strategy<Value = Vec<f64>> {
    prop::collection::vec(-2.0..2.0, 3 * 32 * 16)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_correctly_rounded_result_passes(values in values()) {
        let call = Noisy::new(&values);
        let expected = call.expected();
        let out = Vec::from_iter(expected[0].elements.iter().map(|x| DType::BF16.round(x.value)));
        prop_assert_eq!(call.judge(&expected, &out), (true, 0));
    }

    #[test]
    fn one_element_fails_just_past_its_bound(values in values(), at in 0..512_usize, up: bool) {
        let call = Noisy::new(&values);
        let expected = call.expected();
        let elements = expected[0].elements.as_slice().unwrap();
        let mut out = Vec::from_iter(elements.iter().map(|x| x.value));
        let step = f64::from(elements[at].bound) * if up { 1.0 } else { -1.0 };
        out[at] += 0.999 * step;
        prop_assert_eq!(call.judge(&expected, &out), (true, 0));
        out[at] += 0.002 * step;
        prop_assert_eq!(call.judge(&expected, &out), (false, 1));
    }

    #[test]
    fn errors_within_their_bounds_fail_just_past_the_rms_threshold(values in values()) {
        let call = Noisy::new(&values);
        let expected = call.expected();
        let threshold = rms_threshold(&expected[0], DType::BF16);
        prop_assert!((1.25..1.4).contains(&threshold));
        for (share, is_ok) in [(0.999, true), (1.001, false)] {
            let elements = expected[0].elements.iter();
            let out = Vec::from_iter(elements.map(|x| x.value + share * threshold * f64::from(x.sigma)));
            prop_assert_eq!(call.judge(&expected, &out), (is_ok, 0));
        }
    }
}
