//! A bad call of a recurrence or of its convolution is refused by the name of what is wrong.

use kernproof_reference::DType::{BF16, F16, F32, I32, U8};
use kernproof_tests::File;
use rstest::rstest;
use serde_json::{Value, json};

use crate::bad_tensors::assert_refused;

/// Two sequences of one token, with one head of 2.
fn call(op: &str, params: Value, vectors: [&str; 3]) -> File {
    let file = File::new(json!({"op": op, "params": params}));
    let file = file.with("in.cu_seqlens_q", I32, &[3], &[0.0, 1.0, 2.0]);
    vectors
        .iter()
        .fold(file, |file, name| file.with(&format!("in.{name}"), BF16, &[2, 1, 2], &[0.5]))
}

fn delta(params: Value) -> File {
    let file = call("gated_delta_rule", params, ["q", "k", "v"]);
    file.with("in.g", F32, &[2, 1], &[-1.0]).with("in.beta", F32, &[2, 1], &[0.5])
}

fn scan(params: Value) -> File {
    let file = call("selective_scan", params, ["x", "b", "c"]);
    file.with("in.dt", F32, &[2, 1], &[0.1]).with("in.a", F32, &[1], &[-1.0])
}

fn pooled(shape: &[usize], slots: &[f64]) -> File {
    let file = delta(json!({})).with("in.state", F32, &[4, 1, 2, 2], &[0.0]);
    file.with("in.state_indices", I32, shape, slots)
}

fn drafts(accepted: f64) -> File {
    pooled(&[2, 2], &[0.0, 1.0, 2.0, 3.0]).with("in.num_accepted", I32, &[2], &[accepted])
}

fn conv(taps: usize, length: usize) -> File {
    (File::new(json!({"op": "causal_conv1d"})).with("in.x", BF16, &[3, 2], &[1.0]))
        .with("in.weight", BF16, &[2, taps], &[1.0])
        .with("in.state", BF16, &[1, length, 2], &[0.0])
        .with("in.state_indices", I32, &[1], &[0.0])
}

#[rstest]
#[case(pooled(&[2], &[0.0, 4.0]), "`state_indices`[1] is 4, but `state` has 4 slots")]
#[case(pooled(&[2], &[3.0]), "`state_indices` names slot 3 twice")]
#[case(pooled(&[2], &[0.0, 1.0]).with("in.initial_state", F32, &[2, 1, 2, 2], &[0.0]), "cannot be used together")]
#[case(delta(json!({})).with("in.state_indices", I32, &[2], &[0.0]), "`state_indices` needs the pool")]
#[case(drafts(0.0), "`num_accepted`[0] is 0")]
#[case(drafts(3.0), "`num_accepted`[0] is 3")]
#[case(drafts(1.0).with("in.has_initial_state", U8, &[2], &[1.0]), "cannot be used together")]
#[case(pooled(&[2, 1], &[0.0, 1.0]).with("in.num_accepted", I32, &[2], &[1.0]).with("in.cu_seqlens_q", I32, &[3], &[0.0, 2.0, 2.0]), "sequence 0 has 2 tokens")]
#[case(delta(json!({})).with("in.g", F32, &[2, 1], &[-1.0, 0.5]), "`g`[1, 0] gives γ = 0.5")]
#[case(delta(json!({})).with("in.g", F32, &[2, 1], &[f64::NAN]), "`g`")]
#[case(delta(json!({"beta_scale": 9})), "`beta`[0, 0]")]
#[case(delta(json!({})).with("in.a_log", F32, &[1], &[0.0]), "`a_log` is given")]
#[case(delta(json!({"gate": "softplus"})), "`a_log`")]
#[case(delta(json!({"eps": 0})), "`eps`")]
#[case(delta(json!({"gate_lower_bound": 0})), "`gate_lower_bound`")]
#[case(scan(json!({})).with("in.a", F32, &[1], &[0.5]), "`a`[0] is 0.5")]
#[case(scan(json!({"dt_min": 2, "dt_max": 1})), "`dt_min` is 2")]
#[case(conv(1, 1), "`weight` has 1 tap")]
#[case(conv(4, 2), "`state` holds 2 inputs")]
#[case(conv(4, 4).with("in.num_accepted", I32, &[1], &[1.0]), "sequence 0 needs 5")]
#[case(conv(2, 1).with("in.state", F16, &[1, 1, 2], &[0.0]), "`state` is f16")]
fn a_bad_call_is_refused(#[case] file: File, #[case] phrase: &str) {
    assert_refused(&file, phrase);
}
