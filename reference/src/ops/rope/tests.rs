use rstest::rstest;
use serde_json::{Value, json};

use crate::DType::{self, BF16, F16, F32, I32};
use crate::call::{Call, Views};
use crate::{Element, Memory, Result, Scope};

/// An input's name, type, shape and values.
type Input = (&'static str, DType, Vec<usize>, Vec<f64>);

fn call(params: Value, inputs: Vec<Input>) -> Result<(Call, Memory)> {
    let mut memory = Memory::default();
    let mut views = Views::new();
    for (name, dtype, shape, values) in inputs {
        views.insert(name.into(), memory.add_values(dtype, &shape, &values)?);
    }
    Ok((Call::new("rope", params.as_object().unwrap(), views, &memory)?, memory))
}

/// One head of 1 to 7, and a table whose rows turn by 0, 90 and 180 degrees. Each of `changes`
/// replaces or adds an input, and one without a shape removes it.
fn quarter_turns(changes: Vec<Input>) -> Vec<Input> {
    let table = [[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]].map(|turn| turn.map(|x| [x; 3]));
    let mut inputs = vec![
        ("q", F32, vec![1, 1, 7], (1..=7).map(f64::from).collect()),
        ("positions", I32, vec![1], vec![1.0]),
        ("cos_sin", F32, vec![3, 6], table.as_flattened().concat()),
    ];
    inputs.retain(|input| changes.iter().all(|change| change.0 != input.0));
    inputs.extend(changes.into_iter().filter(|change| !change.2.is_empty()));
    inputs
}

fn no_table() -> Input {
    ("cos_sin", F32, vec![], vec![])
}

fn position(position: f64) -> Input {
    ("positions", I32, vec![1], vec![position])
}

fn three_rows() -> Input {
    ("positions", I32, vec![3, 1], vec![0.0, 1.0, 2.0])
}

fn frequency(frequency: f64) -> Input {
    ("inv_freq", F32, vec![1], vec![frequency])
}

#[rstest]
#[case(json!({}), vec![], [-4, -5, -6, 1, 2, 3, 7])]
#[case(json!({"style": "interleaved"}), vec![], [-2, 1, -4, 3, -6, 5, 7])]
#[case(json!({"rotary_offset": 1}), vec![], [1, -5, -6, -7, 2, 3, 4])]
#[case(json!({"inverse": true, "attention_factor": 2}), vec![], [8, 10, 12, -2, -4, -6, 7])]
#[case(json!({"mrope_section": [0, 2, 1]}), vec![three_rows()], [-4, -5, -3, 1, 2, -6, 7])]
#[case(json!({"mrope_section": [1, 2, 0], "mrope_interleaved": true}), vec![three_rows()], [1, -5, 3, 4, 2, 6, 7])]
fn pairs_turn_and_other_channels_stay(
    #[case] params: Value,
    #[case] changes: Vec<Input>,
    #[case] y: [i32; 7],
) {
    let (call, memory) = call(params, quarter_turns(changes)).unwrap();
    let q = call.expect(&memory, &Scope::default()).unwrap().remove(0).elements;
    assert_eq!(Vec::from_iter(q.iter().map(|element| element.value)), y.map(f64::from));
    assert_eq!(q.iter().filter(|element| element.bound == 0.0).count(), 1);
}

#[test]
fn pairs_written_as_halves_are_a_confusion() {
    let (call, memory) = call(json!({"style": "interleaved"}), quarter_turns(vec![])).unwrap();
    let op = call.operation().unwrap();
    let confusion = op.confusions().iter().find(|it| it.name == "pairs-written-as-halves").unwrap();
    let inputs = call.inputs(&memory).unwrap();
    let q = op.expect_confused(confusion, &call.params, &inputs, &Scope::default()).unwrap();
    let values = Vec::from_iter(q[0].elements.iter().map(|element| element.value));
    assert_eq!(values, [-2.0, -4.0, -6.0, 1.0, 3.0, 5.0, 7.0]);
}

#[rstest]
#[case(json!({}), vec![frequency(1.0)], "both `cos_sin` and `inv_freq`")]
#[case(json!({}), vec![no_table()], "`cos_sin` or `inv_freq` is missing")]
#[case(json!({}), vec![("cos_sin", F32, vec![2, 3], vec![0.0; 6])], "R must be even")]
#[case(json!({}), vec![("cos_sin", F32, vec![2, 0], vec![])], "R is 0")]
#[case(json!({"rotary_offset": 2}), vec![], "do not fit a head of 7")]
#[case(json!({"rotary_offset": u64::MAX}), vec![], "do not fit a head of 7")]
#[case(json!({"attention_factor": 1e39}), vec![], "not finite in f32")]
#[case(json!({}), vec![position(3.0)], "`positions`[0] is 3, but `cos_sin` has 3 rows")]
#[case(json!({}), vec![position(-1.0)], "the limits are 0 and 2^24")]
#[case(json!({}), vec![no_table(), frequency(1.0), position(16_777_217.0)], "the limits are 0 and 2^24")]
#[case(json!({}), vec![no_table(), frequency(3e38), position(2.0)], "`inv_freq` gives pair 0 no finite")]
#[case(json!({}), vec![("cos_sin", F32, vec![2, 2], vec![f64::NAN; 4])], "`cos_sin` gives pair 0 no finite")]
#[case(json!({}), vec![three_rows()], "expected [T]")]
#[case(json!({"mrope_section": [1, 1, 1]}), vec![], "expected [sections, T]")]
#[case(json!({"mrope_section": [1, u64::MAX, 3]}), vec![three_rows()], "must sum to the 3 rotated pairs")]
#[case(json!({}), vec![("k", F32, vec![1, 1, 6], vec![0.0; 6])], "D is 7 from `q`")]
#[case(json!({}), vec![("k", F32, vec![1, 0, 7], vec![])], "Hkv is 0")]
fn a_bad_call_is_refused(#[case] params: Value, #[case] changes: Vec<Input>, #[case] phrase: &str) {
    let result = call(params, quarter_turns(changes))
        .and_then(|(call, memory)| call.expect(&memory, &Scope::default()));
    let refusal = result.unwrap_err().to_string();
    assert!(refusal.contains(phrase), "{refusal}");
}

/// The largest error / bound and the RMS of error / sigma, for a kernel that rounds cos, sin and both
/// products to `steps`, and the sum to `dtype`.
fn budget_used(dtype: DType, steps: DType, declared: Option<DType>, factor: f32) -> (f64, f64) {
    const TOKENS: usize = 256;
    const PAIRS: usize = 32;
    let noise = |at: usize| dtype.round(((at * at) as f64).sin() * 3.0);
    let x = Vec::from_iter((0..TOKENS * 2 * PAIRS).map(noise));
    let positions = Vec::from_iter((0..TOKENS).map(|token| (token * token * 15) as f64));
    let frequencies = Vec::from_iter((0..PAIRS).map(|pair| F32.round(0.5_f64.powi(pair as i32))));
    let inputs = vec![
        ("q", dtype, vec![TOKENS, 1, 2 * PAIRS], x.clone()),
        ("positions", I32, vec![TOKENS], positions.clone()),
        ("inv_freq", F32, vec![PAIRS], frequencies.clone()),
    ];
    let (call, memory) =
        call(json!({"attention_factor": factor, "style": "interleaved"}), inputs).unwrap();
    let mut scope = Scope::default();
    scope.precision.intermediates = declared;
    let expected = call.expect(&memory, &scope).unwrap().remove(0).elements;

    let step = |x: f32| steps.round(x.into()) as f32;
    let rotate = |(at, pair): (usize, &[f64])| {
        let (sin, cos) = (positions[at / PAIRS] as f32 * frequencies[at % PAIRS] as f32).sin_cos();
        let [cos, sin] = [cos, sin].map(|x| step(x * factor));
        let [x1, x2] = [pair[0] as f32, pair[1] as f32];
        [step(x1 * cos) - step(x2 * sin), step(x2 * cos) + step(x1 * sin)]
    };
    let mut largest = 0.0_f64;
    let mut squares = 0.0;
    for (got, &Element { value, bound, sigma }) in
        x.chunks(2).enumerate().flat_map(rotate).zip(&expected)
    {
        let error = (dtype.round(got.into()) - value).abs();
        if error > 0.0 {
            largest = largest.max(error / f64::from(bound));
            squares += (error / f64::from(sigma)).powi(2);
        }
    }
    (largest, (squares / x.len() as f64).sqrt())
}

/// The second factor lies next to a rounding boundary of bf16.
#[rstest]
fn the_default_budget_covers_rounding_every_step(
    #[values(BF16, F16, F32)] dtype: DType,
    #[values(1.0, 1.0039)] factor: f32,
) {
    let (largest, rms) = budget_used(dtype, dtype, None, factor);
    assert!(largest <= 1.0 && rms <= 1.0, "{largest}, {rms}");
    assert!(largest > if dtype == F32 { 0.1 } else { 0.6 }, "the bound is loose: {largest}");
}

#[rstest]
fn with_f32_intermediates_only_the_last_rounding_is_left(#[values(BF16, F16)] dtype: DType) {
    let (largest, rms) = budget_used(dtype, F32, Some(F32), 1.2);
    assert!((0.98..=1.0).contains(&largest) && (0.8..1.05).contains(&rms), "{largest}, {rms}");
    assert!(budget_used(dtype, dtype, Some(F32), 1.2).0 > 2.0);
}
