//! A worker that crashes, hangs or misbehaves costs one case.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kernproof_tests::{Run, kernproof, read_lines};
use rstest::rstest;

use crate::{Scratch, model, rerun, shell_worker};

/// Only the second is f16.
const IDS: [&str; 3] = [
    "attention/2q1kv-d64/prefill-5/bf16/normal",
    "attention/2q1kv-d64/prefill-5/f16/normal",
    "attention/2q1kv-d64/prefill-6/bf16/normal",
];

#[rstest]
#[case("abort-f16", "crash", &["SIGABRT", "last words"])]
#[case("fail-f16", "crash", &["illegal address"])]
#[case("hang-f16", "timeout", &["no answer within 1s"])]
#[case("chatter-f16", "crash", &["broke the protocol", "belongs on stderr"])]
fn the_run_goes_on(#[case] quirk: &str, #[case] status: &str, #[case] phrases: &[&str]) {
    let run = crate::run(&IDS, &model(quirk, "{}")).arg("--timeout=1").report().expect(1, phrases);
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

#[rstest]
#[case("scale-off", "--seed=7")]
#[case("hang-f16", "--timeout=0.2")]
#[case("zeros@2", "--repeat=2")]
#[case("refuse", "--deny-unsupported")]
fn the_rerun_command_reproduces_the_failure(#[case] quirk: &str, #[case] flag: &str) {
    let run = crate::run(&IDS[1..2], &model(quirk, "{}")).arg(flag).report().expect(1, &[]);
    let again = rerun(&Scratch::new(), &run.records[0]).expect(1, &[]);
    assert_eq!(again.records[0]["reason"], run.records[0]["reason"]);
}

/// Runs two cases on a worker that runs `command` before its reply to the second.
fn delaying(scratch: &Scratch, command: &str) -> Command {
    let before = format!(r#"calls=$((calls + 1)); if [ $calls -gt 1 ]; then {command}; fi"#);
    let mut run = crate::run(&["mla_page_bytes"], &shell_worker(&before, ""));
    run.current_dir(scratch.path(""));
    run
}

#[cfg(target_os = "linux")]
#[rstest]
#[case::compiles_once("[ -e built ] || sleep 1.5; : >built", "1", "pass")]
#[case::is_always_slow("sleep 1.5", "1", "timeout")]
#[case::runs_a_compiler("[ -e built ] || timeout 4 yes >/dev/null; : >built", "0.6", "pass")]
#[case::waits_for_nothing("[ -e built ] || sleep 4; : >built", "0.6", "timeout")]
fn time_to_compile_is_no_timeout(
    #[case] command: &str,
    #[case] timeout: &str,
    #[case] status: &str,
) {
    let run = delaying(&Scratch::new(), command).args(["--timeout", timeout]).report();
    assert_eq!(run.statuses(), ["pass", status]);
}

#[test]
fn only_the_first_hang_gets_the_time_to_compile() {
    let ids = [3, 4].map(|tokens| format!("attention/2q1kv-d8/prefill-{tokens}/f16/normal"));
    let run = crate::run(&[], &model("hang-f16", "{}")).args(ids).arg("--timeout=0.6").report();
    assert_eq!(run.statuses(), ["timeout"; 2]);
    let seconds = |at: usize| run.records[at]["seconds"].as_f64().unwrap();
    assert!(seconds(0) >= 3.0 && seconds(1) < 3.0, "{:?}", run.records);
}

#[cfg(target_os = "linux")]
#[rstest]
#[case("exit 1", "crash")]
#[case("exec sleep 30", "timeout")]
fn a_detached_child_that_keeps_the_pipes_does_not_hold_up_the_run(
    #[case] end: &str,
    #[case] status: &str,
) {
    let scratch = Scratch::new();
    // The child ends by itself once the test's folder is gone.
    let child = "setsid -f sh -c 'while [ -e held ]; do sleep 0.1; done'";
    scratch.file("held", "");
    let run = delaying(&scratch, &format!("{child}; {end}")).arg("--timeout=0.5").report();
    assert_eq!(run.statuses(), ["pass", status]);
}

#[cfg(target_os = "linux")]
#[test]
fn no_process_outlives_a_runner_that_is_killed() {
    let scratch = Scratch::new();
    let hang =
        "sleep 60 & near=$!; setsid sleep 60 & echo $$ $near $! >ids.tmp; mv ids.tmp ids; wait";
    let mut runner = delaying(&scratch, hang).stdout(Stdio::null()).spawn().unwrap();
    let within_20_seconds = |is_so: &dyn Fn() -> bool| {
        let start = Instant::now();
        while !is_so() {
            assert!(start.elapsed() < Duration::from_secs(20));
            std::thread::sleep(Duration::from_millis(20));
        }
    };
    within_20_seconds(&|| scratch.path("ids").exists());
    runner.kill().unwrap();
    runner.wait().unwrap();
    // A process that has ended but is not yet reaped has an empty command line.
    let has_ended =
        |id| std::fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default().is_empty();
    let ids = std::fs::read_to_string(scratch.path("ids")).unwrap();
    within_20_seconds(&|| ids.split_whitespace().all(has_ended));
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
