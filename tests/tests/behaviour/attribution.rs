//! A fault stays with the case that caused it, gets the right name, and has a rerun that fails.
#![cfg(unix)]

use kernproof_tests::{Finished, Run};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, model, rerun, shell_worker};

const PLANS: [&str; 2] =
    ["mla_page_bytes/v4-fp8/page64/unpadded/valid", "mla_page_bytes/v4-fp8/page2/valid"];

fn causes(record: &Value) -> Vec<&str> {
    let causes = record["causes"].as_array().into_iter().flatten();
    causes.map(|cause| cause["name"].as_str().unwrap()).collect()
}

/// Runs `PLANS` on a worker that is right, and runs `hook` after its reply to the case of `page` tokens.
fn with_hook(scratch: &Scratch, page: usize, hook: &str) -> Finished {
    let after = format!(r#"case "$call" in *'"page_size":{page}'*) {hook};; esac"#);
    let mut command = crate::run(&PLANS, &shell_worker("", &after));
    command.current_dir(scratch.path("")).report()
}

#[rstest]
fn a_fault_after_the_reply_stays_with_its_case(
    #[values("kill -ABRT $$", "sleep 0.3; exit 3", "echo oops", "sleep 0.3; echo oops")] hook: &str,
    #[values((64, 0), (2, 1))] page_and_place: (usize, usize),
) {
    let (page, place) = page_and_place;
    let scratch = Scratch::new();
    let run =
        with_hook(&scratch, page, hook).expect(1, &["after its reply", "1 pass, 0 wrong, 1 crash"]);
    let mut statuses = ["pass"; 2];
    statuses[place] = "crash";
    assert_eq!(run.statuses(), statuses);
    assert_eq!(run.records[place]["id"], PLANS[place]);
    rerun(&scratch, &run.records[place]).expect(1, &["after its reply"]);
}

#[test]
fn a_worker_may_exit_cleanly_between_calls() {
    with_hook(&Scratch::new(), 64, "sleep 0.2; exit 0").expect(0, &["2 pass"]);
}

#[test]
fn a_fault_in_shutting_down_is_a_warning() {
    let scratch = Scratch::new();
    let run = with_hook(&scratch, 2, "trap 'exit 4' EXIT");
    run.expect(0, &["2 pass", "warning: when its input was closed", "exit status: 4"]);
}

#[rstest]
#[case::tagged("attention/2q1kv-d8/prefill-5/bf16/transposed/normal")]
#[case::untagged("attention/2q1kv-d8/prefill-5/bf16/normal")]
fn a_worker_that_dies_once_is_intermittent(#[case] id: &str) {
    let scratch = Scratch::new();
    let script = r#"test -e died && exec "$0" plain; : >died; echo '{"protocol": 1}'; read -r call; kill -ABRT $$"#;
    let words = ["sh", "-c", script, env!("CARGO_BIN_EXE_model-worker")];
    let mut command = crate::run(&[id], &format!("exec:{}", shell_words::join(words)));
    let run = command.current_dir(scratch.path("")).report().expect(1, &["SIGABRT"]);
    assert_eq!(causes(&run.records[0]), ["intermittent"]);
}

/// The worker keeps the scale of its first call, so each head size is wrong after the other.
#[rstest]
fn state_from_an_earlier_case_is_named_and_rerun(#[values("1", "2")] jobs: &str) {
    let ids = (3..7).flat_map(|tokens| {
        [8, 16].map(|size| format!("attention/2q1kv-d{size}/prefill-{tokens}/bf16/normal"))
    });
    let mut command = crate::run(&[], &model("keep-scale", "{}"));
    let run = command.args(ids).args(["--jobs", jobs]).report().expect(1, &[]);
    for record in run.records.iter().filter(|record| record["status"] != "pass") {
        assert_eq!(causes(record), ["state-between-calls"], "{record}");
        assert_eq!(record["after"].as_array().unwrap().len(), 1);
        rerun(&Scratch::new(), record).expect(1, &["state-between-calls", "0 pass, 1 wrong"]);
    }
}

#[test]
fn a_fault_of_the_case_itself_is_not_called_state() {
    let ids = ["bf16", "f16"].map(|dtype| format!("attention/2q1kv-d8/prefill-5/{dtype}/normal"));
    let run = crate::run(&[], &model("fail-f16", "{}")).args(ids).report().expect(1, &[]);
    assert_eq!((&run.records[1]["causes"], &run.records[1]["after"]), (&json!(null), &json!(null)));
}
