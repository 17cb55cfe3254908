//! A broken tensor file gets exit 2 and a message that names the file and the cause.

use kernproof_reference::DType::{BF16, E4M3, F32, I32, U8};
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::{Value, json};

use crate::Scratch;
use crate::commands::small_attention;

fn with_params(params: Value) -> File {
    small_attention().meta("case", json!({"op": "attention", "params": params}))
}

fn paged(table: &[f64], keys: f64) -> File {
    (small_attention().without("in.k").without("in.v"))
        .with("in.k_cache", BF16, &[3, 2, 1, 1], &[1.0])
        .with("in.v_cache", BF16, &[3, 2, 1, 1], &[1.0])
        .with("in.block_table", I32, &[1, table.len()], table)
        .with("in.seq_lens_k", I32, &[1], &[keys])
}

fn write_to(slots: &[f64]) -> File {
    File::new(json!({"op": "kv_cache_write"}))
        .with("in.k", BF16, &[2, 1, 1], &[1.0])
        .with("in.v", BF16, &[2, 1, 1], &[1.0])
        .with("in.k_cache", BF16, &[1, 4, 1, 1], &[0.0])
        .with("in.v_cache", BF16, &[1, 4, 1, 1], &[0.0])
        .with("in.slot_mapping", I32, &[2], slots)
}

fn offsets(q: &[f64], k: &[f64]) -> File {
    small_attention().with("in.cu_seqlens_q", I32, &[q.len()], q).with(
        "in.cu_seqlens_k",
        I32,
        &[k.len()],
        k,
    )
}

fn of_x(op: &str, params: Value, x: f64) -> File {
    File::new(json!({"op": op, "params": params})).with("in.x", F32, &[1], &[x])
}

/// A few kilobytes that describe 2^24 keys for each of 2^20 rows.
fn endless() -> File {
    File::new(json!({"op": "attention"}))
        .with("in.q", BF16, &[1 << 12, 256, 1], &[1.0])
        .with("in.k_cache", BF16, &[1, 4096, 1, 1], &[1.0])
        .with("in.v_cache", BF16, &[1, 4096, 1, 1], &[1.0])
        .with("in.block_table", I32, &[1, 4096], &[0.0])
        .with("in.seq_lens_k", I32, &[1], &[f64::from(1 << 24)])
}

#[rstest]
#[case(with_params(json!({"window_lft": 3})), "unknown key `window_lft`; did you mean `window_left`?")]
#[case(with_params(json!({"causal_align": "topleft"})), "did you mean `top_left`?")]
#[case(with_params(json!({"causal": "yes"})), "`causal`: invalid type")]
#[case(with_params(json!({"lse_base": 2})), "`lse_base`: expected the string")]
#[case(with_params(json!({"window_left": -2})), "`window_left` is -2")]
#[case(with_params(json!({"softcap": -1})), "`softcap` is -1")]
#[case(with_params(json!({"scale": 1e300})), "`scale` is 1e300")]
#[case(small_attention().meta("case", json!({"op": "atention"})), "did you mean `attention`?")]
#[case(small_attention().meta("case", json!({"op": "attention", "parms": {}})), "did you mean `params`?")]
#[case(small_attention().meta("case", "{"), "metadata `case`")]
#[case(File { metadata: [("a".into(), "b".into())].into(), ..small_attention() }, "`case` is missing")]
#[case(small_attention().meta("kernproof_format", 2), "this kernproof reads 1")]
#[case(small_attention().meta("declare", json!({"partial": "f32"})), "did you mean `partials`?")]
#[case(small_attention().meta("declare", json!({"exp_error": 1})), "`exp_error` is 1")]
#[case(small_attention().without("in.v"), "`v` is missing")]
#[case(small_attention().with("in.sink", F32, &[1], &[0.0]), "did you mean `sinks`?")]
#[case(small_attention().with("q", F32, &[1], &[0.0]), "neither `in.` nor `out.`")]
#[case(small_attention().with("in.k", BF16, &[3, 1, 2], &[0.0]), "Dk is 1 from `q`")]
#[case(small_attention().with("in.k", BF16, &[3, 1], &[0.0]), "expected [Tk, Hkv, Dk]")]
#[case(small_attention().with("in.k", U8, &[3, 1, 1], &[0.0]), "`k` has type u8")]
#[case(small_attention().with("in.k", BF16, &[3, 2, 1], &[0.0]).with("in.v", BF16, &[3, 2, 1], &[0.0]), "not a multiple")]
#[case(small_attention().with("in.v", BF16, &[3, 1, 0], &[0.0]), "Dv is 0")]
#[case(small_attention().with("in.v", BF16, &[3, 1, 1], &[0.0, f64::NAN]), "`v`[1, 0, 0] is NaN")]
#[case(small_attention().with("in.seq_lens_k", I32, &[1], &[3.0]), "give one")]
#[case(offsets(&[1.0, 2.0], &[0.0, 3.0]), "`cu_seqlens_q` must start at 0")]
#[case(offsets(&[0.0, 3.0, 2.0], &[0.0, 1.0, 3.0]), "`cu_seqlens_q` decreases")]
#[case(offsets(&[0.0, 2.0], &[0.0, 4.0]), "`cu_seqlens_k` ends at 4")]
#[case(paged(&[0.0, 3.0], 3.0), "`block_table`[0, 1] is page 3, out of range")]
#[case(paged(&[-1.0, 0.0], 3.0), "`block_table`[0, 0] is page -1")]
#[case(paged(&[0.0], 3.0), "`block_table` has only 1 pages of 2")]
#[case(paged(&[0.0], -1.0), "`seq_lens_k`[0] is -1")]
#[case(write_to(&[0.0, 4.0]), "`slot_mapping`[1] is 4")]
#[case(write_to(&[2.0, 2.0]), "slot 2 twice")]
#[case(File::new(json!({"op": "cast"})).with("in.x", F32, &[1], &[0.0]), "`format` is missing")]
#[case(File::new(json!({"op": "cast", "params": {"format": "e2m1"}})).with("in.x", F32, &[1], &[f64::NAN]), "NaN")]
#[case(small_attention().with("in.q", BF16, &[0, 1 << 40, 1], &[0.0]), "past the limit")]
#[case(with_params(json!({"k_amax": 0})), "`k_amax` is 0")]
#[case(with_params(json!({"q_amax": -1})), "`q_amax` is -1")]
#[case(with_params(json!({"p_qdq": "nvfp4", "kv_tile": 24})), "`kv_tile` is 24")]
#[case(with_params(json!({"kv_splits": 0})), "`kv_splits` is 0")]
#[case(with_params(json!({"sparsity_n": 4})), "`sparsity_n` is 4")]
#[case(with_params(json!({"sparsity_m": 6})), "`sparsity_m` is 6")]
#[case(with_params(json!({"skip_softmax_threshold": 1})), "`skip_softmax_threshold` is 1")]
#[case(with_params(json!({"v_cache_quantized": true})), "needs `v_qdq`")]
#[case(with_params(json!({"k_qdq": "nvfp4", "k_scale": 2})), "`k_qdq` needs a `k_scale` of 1")]
#[case(with_params(json!({"v_qdq": "nvfp4"})).with("in.v", E4M3, &[3, 1, 1], &[1.0]), "`v_qdq` cannot")]
#[case(with_params(json!({"p_qdq": "nvfp4"})).with("in.v", E4M3, &[3, 1, 1], &[1.0]), "`p_qdq` nvfp4 cannot")]
#[case(with_params(json!({"q_qdq": "nvfp4"})).with("in.q", BF16, &[2, 1, 1], &[f64::NAN]), "`q`[0, 0, 0] is NaN")]
#[case(write_to(&[0.0, 1.0]).meta("case", json!({"op": "kv_cache_write", "params": {"v_qdq": "nvfp4"}})), "is missing")]
#[case(of_x("nvfp4_qdq", json!({}), f64::INFINITY), "`x`[0] is inf")]
#[case(of_x("nvfp4_qdq", json!({"global_amax": 0}), 1.0), "`global_amax` is 0")]
#[case(of_x("nvfp4_qdq", json!({"axis": 1}), 1.0), "`axis` is 1")]
#[case(of_x("nm_sparsify", json!({}), f64::NAN), "`x`[0] is NaN")]
#[case(of_x("nm_sparsify", json!({"n": 5}), 1.0), "`n` is 5")]
#[case(endless(), "past the limit")]
fn a_bad_call_is_refused(#[case] file: File, #[case] phrase: &str) {
    assert_refused(&file, phrase);
}

pub fn assert_refused(file: &File, phrase: &str) {
    let scratch = Scratch::new();
    let (input, output) = (scratch.path("bad.safetensors"), scratch.path("out.safetensors"));
    file.write(&input);
    kernproof!("eval", input, "-o", output).finish().expect(2, &["bad.safetensors", phrase]);
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 1, "something was written");
    kernproof!("verify", input).finish().expect(2, &["bad.safetensors", phrase]);
}

#[test]
fn a_damaged_file_is_refused_and_the_others_are_still_judged() {
    let scratch = Scratch::new();
    let good = scratch.path("good.safetensors");
    small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.0]).write(&good);
    let bytes = std::fs::read(&good).unwrap();
    for damaged in
        [&[][..], b"not a tensor file", &[0xFF; 64], &bytes[..40], &bytes[..bytes.len() - 1]]
    {
        scratch.file("damaged.safetensors", damaged);
        let phrases = ["damaged.safetensors: not a valid safetensors file", "1 pass"];
        kernproof!("verify", scratch.path("")).finish().expect(2, &phrases);
    }
}

#[test]
fn a_huge_file_is_refused_unread() {
    let scratch = Scratch::new();
    std::fs::File::create(scratch.path("huge.safetensors")).unwrap().set_len(5 << 30).unwrap();
    kernproof!("verify", scratch.path("huge.safetensors"))
        .finish()
        .expect(2, &["limit of 4096 MiB"]);
}

#[test]
fn verify_needs_something_to_judge() {
    let scratch = Scratch::new();
    kernproof!("verify", scratch.path("")).finish().expect(2, &["no .safetensors file"]);
    kernproof!("verify", scratch.path("absent")).finish().expect(2, &["absent"]);
}
