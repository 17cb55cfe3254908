//! Every report says what a pass rests on, and how small an error it would have caught.

use kernproof_reference::DType::F64;
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, model};

/// The model worker, behind a filter that edits its greeting and its replies.
fn edited_model(precision: &str, script: &str) -> String {
    let words = ["sh", "-c", r#""$0" plain "$1" | perl -e "$2""#];
    let relay = format!("$| = 1; while (sysread STDIN, $_, 65536) {{ {script}; print }}");
    let arguments = [env!("CARGO_BIN_EXE_model-worker"), precision, &relay];
    format!("exec:{}", shell_words::join(words.into_iter().chain(arguments)))
}

#[cfg(unix)]
#[test]
fn what_was_declared_fixed_and_left_out_is_in_every_report() {
    let scratch = Scratch::new();
    scratch.file("suite.toml", super::SUITE);
    let backend = edited_model(
        r#"{"p": "e4m3"}"#,
        r#"s/"protocol":1/"protocol":1,"operations":{"attention":{"fixed":{"scale":0.3}}}/;
           s/"omitted":\[\]/"omitted":["lse"],"not_tested":["paging"]/"#,
    );
    let mut command = kernproof!("qualify", "attention/3q1kv-d8", "--backend", backend);
    command.args(["--cases=suite.toml", "-o", "q"]).current_dir(scratch.path(""));
    let run = command.finish().expect(0, &[]);
    let documents =
        ["junit.xml", "summary.md", "index.html"].map(|name| scratch.text(&format!("q/{name}")));
    for text in documents.iter().chain([&run.stdout]) {
        for phrase in [
            "p = e4m3 (attention)",
            "scale = 0.3 (attention)",
            "`lse`, which the kernel did not return, in 3 cases of attention",
            "paging, which the adapter did for the kernel, in 3 cases",
            "error caught",
        ] {
            assert!(text.contains(phrase), "{phrase} is not in:\n{text}");
        }
    }
    let conditions = &scratch.summary("q")["backends"][0]["conditions"]["attention"];
    assert_eq!(conditions["declared"], json!({"p": ["e4m3"]}));
    assert_eq!(conditions["fixed"], json!({"scale": [0.3]}));
    assert_eq!(conditions["not_returned"], json!({"lse": 3}));
    assert_eq!(conditions["not_tested"], json!({"paging": 3}));
    assert!(scratch.text("q/results.jsonl").contains(r#""not_returned":["lse"]"#));
}

#[rstest]
#[case("attention/2q1kv-d64/prefill-40/bf16/normal", json!({}))]
#[case("attention/2q1kv-d64/decode-300/f16/normal", json!({}))]
#[case("attention/8q2kv-d64/chunk-30of200/bf16/normal", json!({"p": "e4m3"}))]
fn the_detectable_error_is_where_the_verdict_turns(
    #[case] id: &str,
    #[case] precision: serde_json::Value,
) {
    let scratch = Scratch::new();
    kernproof!("export", id, "-o", scratch.path("")).finish().expect(0, &[]);
    let path = scratch.path(&format!("{}.safetensors", id.replace('/', "__")));
    kernproof!("eval", path, "-o", path).finish().expect(0, &[]);
    let exact = File::read(&path).meta("declare", precision);
    let verify_times = |factor: f64| {
        let out = &exact.tensors["out.out"];
        let values = Vec::from_iter(out.values.iter().map(|x| x * factor));
        exact.clone().with("out.out", F64, &out.shape, &values).write(&path);
        kernproof!("verify", path, "--verbose").report()
    };
    let right = verify_times(1.0).expect(0, &["smallest error caught: "]);
    let error = right.records[0]["outputs"][0]["detectable_error"].as_f64().unwrap();
    verify_times(1.0 + 0.95 * error).expect(0, &[]);
    verify_times(1.0 + 1.05 * error).expect(1, &["smallest error caught: "]);
}

#[rstest]
#[case::alone("", "not-covered")]
#[case::beside_another(", 'attention/3q1kv-d64/prefill-9/bf16/normal'", "qualified")]
fn a_case_that_is_loose_for_any_kernel_counts_neither_way(
    #[case] other: &str,
    #[case] verdict: &str,
) {
    let scratch = Scratch::new();
    let ids = format!("['attention/3q1kv-d64/prefill-9/bf16/sinks/deep'{other}]");
    scratch.file("suite.toml", format!("version = 1\n[[cases]]\nids = {ids}"));
    let mut command = kernproof!("qualify", "attention/3q1kv-d64", "--no-sweep", "--backend=cpu");
    command.args(["--cases=suite.toml", "-o", "q"]).current_dir(scratch.path(""));
    command.finish().expect(0, &["counts neither for nor against"]);
    let attention = &scratch.summary("q")["backends"][0]["operations"]["attention"];
    assert_eq!(attention["3q1kv-d64"]["verdict"], verdict);
}

#[rstest]
#[case("{}", "qualified")]
#[case(r#"{"scores": "bf16"}"#, "not-covered")]
fn a_pass_that_could_catch_nothing_does_not_qualify(
    #[case] precision: &str,
    #[case] verdict: &str,
) {
    let scratch = Scratch::new();
    scratch.file(
        "suite.toml",
        "version = 1\n[[cases]]\nids = ['attention/3q1kv-d64/prefill-9/f16/deep']",
    );
    let mut command = kernproof!(
        "qualify",
        "attention/3q1kv-d64",
        "--no-sweep",
        "--backend",
        model("plain", precision)
    );
    command.args(["--cases=suite.toml", "-o", "q"]).current_dir(scratch.path(""));
    let run = command.finish().expect(0, &["1 pass"]);
    let attention = &scratch.summary("q")["backends"][0]["operations"]["attention"];
    assert_eq!(attention["3q1kv-d64"]["verdict"], verdict);
    let is_loose = verdict != "qualified";
    let documents =
        ["junit.xml", "summary.md", "index.html"].map(|name| scratch.text(&format!("q/{name}")));
    for text in documents.iter().chain([&run.stdout]) {
        assert_eq!(text.contains("1 case of attention would pass with an error of 50%"), is_loose);
    }
    assert_eq!(scratch.text("q/results.jsonl").contains(r#""loose":"declaration""#), is_loose);
}
