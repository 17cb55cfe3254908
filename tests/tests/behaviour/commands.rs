//! `list`, `run`, `eval` and `verify` on good input.

use std::collections::HashSet;

use kernproof_reference::DType::{self, BF16, E4M3, E5M2, F16, F32, F64, I64};
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::json;

use crate::Scratch;

fn listed(arguments: &[&str]) -> HashSet<String> {
    kernproof!("list")
        .args(arguments)
        .finish()
        .expect(0, &[])
        .stdout
        .lines()
        .map(Into::into)
        .collect()
}

#[test]
fn each_tier_includes_the_one_before() {
    let [smoke, full, stress] =
        ["smoke", "full", "stress"].map(|tier| listed(&["attention", "--tier", tier]));
    assert!(smoke.len() >= 60 && full.len() >= 300 && stress.len() > full.len());
    assert!(smoke.is_subset(&full) && full.is_subset(&stress));
    assert_eq!(listed(&["attention/"]), smoke);
}

#[test]
fn a_whole_id_is_found_in_any_tier() {
    let id = "attention/inkling-local/decode-131072/f16/paged16/ladder";
    assert_eq!(listed(&[id]), HashSet::from([id.to_owned()]));
}

#[rstest]
#[case(&["atention"], "did you mean `attention`")]
#[case(&["inkling-local"], "did you mean '*/inkling-local/*'")]
#[case(&["cast", "nothing/*"], "`nothing/*` matches no case")]
#[case(&["*/past2e31/*"], "try --tier full")]
#[case(&["*/decode-131072/*"], "try --tier stress")]
#[case(&["attention/[a"], "bad filter")]
#[case(&["--tier", "ful"], "did you mean `full`")]
fn a_filter_that_matches_nothing_is_an_error(#[case] arguments: &[&str], #[case] phrase: &str) {
    kernproof!("list").args(arguments).finish().expect(2, &[phrase]);
    kernproof!("run").args(arguments).finish().expect(2, &[phrase]);
}

#[test]
fn a_users_suite_runs_as_windows_saves_it_and_may_reuse_a_name() {
    let scratch = Scratch::new();
    let suite = "\u{feff}version = 1\r\n[geometry.llama3-8b]\r\nq_heads = 3\r\nhead_size = 8\r\n\
                 [[cases]]\r\nids = ['attention/llama3-8b/prefill-{3,5}/f16/normal']\r\n";
    scratch.file("mine.TOML", suite);
    let mut command =
        kernproof!("run", "*/prefill-[35]/*", "--backend=cpu", "--cases", scratch.path(""));
    let run = command.report().expect(0, &["2 pass"]);
    assert_eq!(run.records[0]["outputs"][0]["elements"], 3 * 3 * 8);
}

#[test]
fn the_seed_changes_the_inputs() {
    let worst = |seed: &str| {
        let id = "merge_attention_states/inkling-global/prefill-17/bf16/parts2/normal";
        let run = kernproof!("run", id, "--backend=cpu", "--seed", seed).report().expect(0, &[]);
        run.records[0]["outputs"][0]["worst"].clone()
    };
    assert_eq!(worst("1"), worst("1"));
    assert_ne!(worst("1"), worst("2"));
}

#[test]
fn a_report_that_cannot_be_written_is_refused_before_the_run() {
    let path = Scratch::new().path("missing/report.jsonl");
    let run = kernproof!("run", "cast", "--jsonl", path)
        .finish()
        .expect(2, &["cannot write", "report.jsonl"]);
    assert_eq!(run.stdout, "");
}

/// Two queries and three keys, with equal scores.
pub fn small_attention() -> File {
    File::new(json!({"op": "attention", "params": {"causal": true}}))
        .with("in.q", BF16, &[2, 1, 1], &[0.0])
        .with("in.k", BF16, &[3, 1, 1], &[1.0])
        .with("in.v", BF16, &[3, 1, 1], &[0.0, 0.0, 3.0])
}

fn eval(file: &File, arguments: &[&str]) -> File {
    let scratch = Scratch::new();
    let (input, output) = (scratch.path("in.safetensors"), scratch.path("out.safetensors"));
    file.write(&input);
    kernproof!("eval", input, "-o", output).args(arguments).finish().expect(0, &[]);
    File::read(&output)
}

#[rstest]
#[case(&[], F64)]
#[case(&["--backend", "cpu"], BF16)]
fn eval_computes_the_outputs(#[case] arguments: &[&str], #[case] dtype: DType) {
    let out = &eval(&small_attention(), arguments).tensors["out.out"];
    assert_eq!((out.dtype, &out.values[..]), (dtype, &[0.0, 1.0][..]));
}

#[rstest]
fn a_call_without_tokens_is_legal(
    #[values(&[][..], &["--backend", "cpu"][..])] arguments: &[&str],
) {
    let no_queries = small_attention().with("in.q", BF16, &[0, 1, 1], &[0.0]);
    assert_eq!(eval(&no_queries, arguments).tensors["out.out"].shape, [0, 1, 1]);
    let no_keys = small_attention().with("in.k", BF16, &[0, 1, 1], &[0.0]).with(
        "in.v",
        BF16,
        &[0, 1, 1],
        &[0.0],
    );
    assert_eq!(eval(&no_keys, arguments).tensors["out.lse"].values, [f64::NEG_INFINITY; 2]);
}

fn small_write(cache: DType) -> File {
    File::new(json!({"op": "kv_cache_write", "params": {"k_scale": 0.5}}))
        .with("in.k", F32, &[1, 1, 2], &[1e9, 8.5])
        .with("in.v", F32, &[1, 1, 2], &[-1e9, 0.0])
        .with("in.slot_mapping", I64, &[1], &[1.0])
        .with("in.k_cache", cache, &[1, 2, 1, 2], &[2.0])
        .with("in.v_cache", cache, &[1, 2, 1, 2], &[3.0])
}

#[rstest]
#[case(E4M3, 448.0)]
#[case(E5M2, 57344.0)]
fn an_fp8_write_clamps(#[case] cache: DType, #[case] largest: f64) {
    let written = eval(&small_write(cache), &[]);
    assert_eq!(written.tensors["out.k_cache"].values, [2.0, 2.0, largest, 16.0]);
    assert_eq!(written.tensors["out.v_cache"].values, [3.0, 3.0, -largest, 0.0]);
    assert_eq!(written.tensors["in.k_cache"].values, [2.0; 4]);
}

#[rstest]
#[case::right(small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.0]), 0, "1 pass")]
#[case::wider(small_attention().with("out.out", F64, &[2, 1, 1], &[0.0, 1.0]), 0, "1 pass")]
#[case::top_left(small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0]), 1, "out[1, 0, 0]")]
#[case::missing(small_attention(), 1, "`out` is missing")]
#[case::misshapen(small_attention().with("out.out", BF16, &[2, 1], &[0.0, 1.0]), 1, "expected [2, 1, 1]")]
#[case::narrower(small_attention().with("out.out", E4M3, &[2, 1, 1], &[0.0, 1.0]), 1, "expected bf16 or wider")]
#[case::optional_output(
    small_attention().with("out.out", F16, &[2, 1, 1], &[0.0, 1.0]).with("out.lse", F32, &[2, 1], &[1.0]), 1, "`lse`")]
#[case::undeclared(small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.03]), 1, "outside their budget")]
#[case::declared(
    small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.03]).meta("declare", json!({"p": "e4m3"})), 0, "1 pass")]
#[case::declared_under_its_key(
    small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.03]).meta("declare", json!({"precision": {"p": "e4m3"}})), 0, "1 pass")]
#[case::cache(eval(&small_write(E4M3), &[]), 0, "1 pass")]
#[case::cache_unwritten(eval(&small_write(E4M3), &[]).with("out.k_cache", E4M3, &[1, 2, 1, 2], &[2.0]), 1, "differ")]
#[case::cache_overwritten(
    eval(&small_write(E4M3), &[]).with("out.k_cache", E4M3, &[1, 2, 1, 2], &[448.0, 16.0]), 1, "does not address")]
fn verify_judges_a_file(#[case] file: File, #[case] code: i32, #[case] phrase: &str) {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("inner")).unwrap();
    file.write(&scratch.path("inner/case.safetensors"));
    kernproof!("verify", scratch.path("")).finish().expect(code, &[phrase]);
}

#[test]
fn eval_answers_each_line_of_a_jsonl_file() {
    let scratch = Scratch::new();
    let good = scratch.file("good.jsonl", "\u{feff}{\"op\": \"cats\"}\r\n\r\n{\"op\": \"cast\"}");
    let run =
        kernproof!("eval", good).finish().expect(0, &["did you mean `cast`", "takes tensors"]);
    assert!(
        run.stdout.lines().all(|line| line.starts_with(r#"{"error":"#))
            && run.stdout.lines().count() == 2
    );
    let bad = scratch.file("bad.jsonl", "{\"op\": \"cast\"}\n{\"op\"");
    kernproof!("eval", bad).finish().expect(2, &["bad.jsonl:2: not JSON"]);
}

#[cfg(target_os = "linux")]
#[rstest]
#[case(&["list", "cast"])]
#[case(&["run", "cast/e2m1", "--backend=cpu"])]
fn output_that_is_lost_is_an_error(#[case] arguments: &[&str]) {
    let full = std::fs::File::create("/dev/full").unwrap();
    kernproof!(arguments[0])
        .args(&arguments[1..])
        .stdout(full)
        .finish()
        .expect(2, &["cannot write to stdout"]);
}

#[rstest]
#[case(&["list", "cast"], 0)]
#[case(&["list", "nothing"], 2)]
fn a_reader_that_has_gone_changes_no_exit_code(#[case] arguments: &[&str], #[case] code: i32) {
    let (_, closed) = std::io::pipe().unwrap();
    let mut command = kernproof!(arguments[0]);
    command.args(&arguments[1..]).stdout(closed.try_clone().unwrap()).stderr(closed);
    assert_eq!(command.status().unwrap().code(), Some(code));
}

#[rstest]
#[case("--jsonl x --html x", "--jsonl and --html are both x")]
#[case("--junit x --markdown ./x", "--junit and --markdown are both")]
#[case("--jsonl x --html x.partial", "--jsonl and --html are both")]
#[case("--known-failures x --html x", "--known-failures and --html are both")]
fn two_files_with_one_path_are_refused(#[case] arguments: &str, #[case] phrase: &str) {
    let scratch = Scratch::new();
    let mut command = kernproof!("run", "cast");
    command.args(arguments.split(' ')).current_dir(scratch.path("")).finish().expect(2, &[phrase]);
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 0);
}
