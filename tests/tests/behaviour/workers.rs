//! A worker that crashes, hangs or misbehaves costs one case.

use std::process::{Command, Stdio};
use std::time::Duration;

use kernproof_tests::{Run, kernproof, read_lines};
use rstest::rstest;

use crate::{Scratch, model};

/// Only the second is f16.
const IDS: [&str; 3] = [
    "attention/2q1kv-d64/prefill-5/bf16/normal",
    "attention/2q1kv-d64/prefill-5/f16/normal",
    "attention/2q1kv-d64/prefill-6/bf16/normal",
];

#[rstest]
#[case("abort-f16", "crash", &["SIGABRT", "last words"])]
#[case("fail-f16", "crash", &["illegal address"])]
#[case("hang-f16", "timeout", &["no answer within 3s"])]
#[case("chatter-f16", "crash", &["broke the protocol", "belongs on stderr"])]
fn the_run_goes_on(#[case] quirk: &str, #[case] status: &str, #[case] phrases: &[&str]) {
    let run = crate::run(&IDS, &model(quirk, "{}")).arg("--timeout=3").report().expect(1, phrases);
    assert_eq!(run.statuses(), ["pass", status, "pass"]);
    assert!(!run.stdout.contains('\u{1b}'));
}

#[test]
fn fail_fast_stops_at_the_first_failure() {
    let run = crate::run(&IDS, &model("fail-f16", "{}")).arg("--fail-fast").report().expect(1, &[]);
    assert_eq!(run.statuses(), ["pass", "crash"]);
}

#[test]
fn unsupported_is_never_a_pass() {
    let some = || crate::run(&IDS, &model("refuse-f16", "{}"));
    let run = some().finish().expect(0, &["not today"]);
    assert!(run.stdout.ends_with("2 pass, 0 wrong, 0 crash, 0 timeout, 1 unsupported\n"));
    some().arg("--deny-unsupported").finish().expect(1, &[]);
    crate::run(&IDS, &model("refuse", "{}")).finish().expect(2, &["no case was judged"]);
}

#[rstest]
#[case("exec:./no-such-program", "cannot start")]
#[case("exec:true", "without a greeting")]
#[case(r#"exec:echo '{"protocol": 99}'"#, "version 99")]
#[case("exec:", "needs a command")]
#[case("cdua", "did you mean `cuda`")]
fn a_back_end_that_cannot_start_is_a_usage_error(#[case] backend: &str, #[case] phrase: &str) {
    kernproof!("run", "cast", "--backend", backend).finish().expect(2, &[phrase]);
}

#[test]
fn without_a_gpu_the_default_is_cpu_but_cuda_does_not_fall_back() {
    let run = || {
        let mut command = kernproof!("run", "cast/e2m1");
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    run().finish().expect(0, &["back end: cpu", "cuda is unavailable"]);
    run().arg("--backend=cuda").finish().expect(2, &["cuda is unavailable"]);
}

#[test]
fn the_rerun_command_reproduces_the_failure() {
    let run = crate::run(&IDS[..1], &model("scale-off", "{}")).arg("--seed=7").report();
    let words = shell_words::split(run.records[0]["rerun"].as_str().unwrap()).unwrap();
    let again = Command::new(&words[0]).args(&words[1..]).report().expect(1, &[]);
    assert_eq!(again.records[0]["reason"], run.records[0]["reason"]);
}

#[cfg(target_os = "linux")]
#[test]
fn an_interrupt_keeps_the_results_and_leaves_no_worker() {
    let scratch = Scratch::new();
    let (report, pid_file) = (scratch.path("report.jsonl"), scratch.path("pid"));
    let script = r#"echo $$ > "$0"; exec "$1" hang-f16"#;
    let words =
        ["sh", "-c", script, pid_file.to_str().unwrap(), env!("CARGO_BIN_EXE_model-worker")];
    let mut command = crate::run(&IDS, &format!("exec:{}", shell_words::join(words)));
    let mut child =
        command.arg("-v").arg("--jsonl").arg(&report).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()));
    assert!(lines.any(|line| line.unwrap().starts_with("PASS")));
    std::thread::sleep(Duration::from_millis(200));

    Command::new("sh")
        .args(["-c", "kill -INT $0", &child.id().to_string()])
        .finish()
        .expect(0, &[]);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(read_lines(&report).len(), 1);
    let worker = std::fs::read_to_string(pid_file).unwrap();
    assert!(!std::path::Path::new("/proc").join(worker.trim()).exists());
}
