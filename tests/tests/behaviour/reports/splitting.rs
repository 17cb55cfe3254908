//! Shards, jobs, and runs that end early. However a run is cut up, its verdicts are the same.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use kernproof_tests::{Run, read_lines};

use super::{CASES, Machine, results};
use crate::Scratch;

/// The two f16 cases crash.
const QUIRKS: &str = "fail-f16";

fn assert_same_as_unbroken(scratch: &Scratch, folder: &str) {
    scratch.qualify("-o whole").quirks(QUIRKS).finish().expect(1, &[]);
    let lines = |folder| results(&scratch.path(folder).join("results.jsonl"));
    assert_eq!(lines(folder), lines("whole"));
    assert_eq!(scratch.summary(folder)["backends"], scratch.summary("whole")["backends"]);
    assert_eq!(scratch.verdicts(folder), ["qualified", "failed"]);
}

#[test]
fn four_merged_shards_give_the_verdicts_of_one_run() {
    let scratch = Scratch::new();
    for shard in 1..=4 {
        scratch.qualify(&format!("--shard {shard}/4 -o {shard}")).quirks(QUIRKS).finish();
    }
    scratch.report("merge 3 1 4 2 -o merged").finish().expect(1, &["1 qualified, 1 failed"]);
    assert_same_as_unbroken(&scratch, "merged");
    scratch.report("merge 1 2 4 -o no").finish().expect(2, &["a shard is missing: 3/4"]);
    scratch.report("merge 1 2 3 4 2 -o no").finish().expect(2, &["both shard 2/4"]);
    let of_another =
        scratch.text("1/qualification.json").replace(r#""name": "exec"#, r#""name": "x"#);
    scratch.file("1/qualification.json", of_another);
    scratch.report("merge 1 2 3 4 -o no").finish().expect(2, &["are not those that"]);
    assert!(!scratch.path("no").exists());
}

#[test]
fn cost_follows_the_work_and_not_the_position() {
    let catalog = kernproof_cases::Catalog::load(&[]).unwrap();
    let cost = |id: &str| catalog.unlisted(id).unwrap().cost();
    let [near, far] = [90, 900_000].map(|keys| {
        ["inkling_qkv_prep", "attention"]
            .map(|op| cost(&format!("{op}/inkling-global/decode-{keys}/bf16/normal")))
    });
    assert!(far[0] == near[0] && far[1] > 100 * near[1], "{near:?} {far:?}");
}

#[test]
fn merge_refuses_a_part_of_anything_else() {
    let scratch = Scratch::new();
    scratch.run("--shard 1/2 --jsonl a").finish().expect(0, &[]);
    let second = |more: &str| scratch.run(&format!("--shard 2/2 --jsonl b {more}"));
    let merge = |code, phrase| scratch.report("merge a b").finish().expect(code, &[phrase]);
    second("cast/e2m1").finish();
    merge(2, "another suite");
    second("--seed 1").finish();
    merge(2, "`seed` is 1, not 0");
    second("").gpu("Acme X1", "580.1").finish();
    merge(2, "another device or driver");
    second("").finish();
    merge(0, "7 pass");
    scratch.file("b", scratch.text("b").split_once('\n').unwrap().1);
    merge(2, "b: the report has only");
}

#[test]
fn jobs_give_the_verdicts_of_one_run() {
    let scratch = Scratch::new();
    scratch.qualify("--jobs 3 -o q").quirks(QUIRKS).finish().expect(1, &[]);
    assert_same_as_unbroken(&scratch, "q");
}

#[test]
fn a_killed_run_resumes_and_loses_no_finished_case() {
    let scratch = Scratch::new();
    let mut command = scratch.qualify("-o q --verbose");
    let mut child = command.quirks("stall-f16").stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(lines.filter(|line| line.as_ref().unwrap().starts_with("PASS")).take(4).count(), 4);
    scratch.qualify("-o q --resume").finish().expect(2, &["another run is writing it"]);
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None);
    assert_eq!(scratch.verdicts("q"), ["not-covered"; 2]);

    let kept = scratch.text("q/results.jsonl.partial");
    scratch.file("q/results.jsonl.partial", format!("{kept}{{\"version\":1,\"id\":\"atten"));
    let mut on_other_driver = scratch.qualify("-o q --resume");
    on_other_driver.gpu("Acme X1", "580.1").finish().expect(2, &["another device or driver"]);
    scratch.qualify("-o q --resume --repeat 2").finish().expect(2, &["`repeat` is 3, not 2"]);

    scratch
        .qualify("-o q --resume")
        .quirks(QUIRKS)
        .finish()
        .expect(1, &["4 of 7 results are kept"]);
    assert!(scratch.text("q/results.jsonl").starts_with(&kept), "a finished case ran again");
    assert_same_as_unbroken(&scratch, "q");
}

#[cfg(unix)]
#[test]
fn a_scheduler_that_ends_the_worker_first_accuses_no_kernel() {
    let scratch = Scratch::new();
    let script = r#"echo '{"protocol": 1}'; read -r call; : >called; kill -TERM $$"#;
    let backend = format!("exec:{}", shell_words::join(["sh", "-c", script]));
    let mut command = crate::run(&["attention/3q1kv-d8/prefill-3/bf16/normal"], &backend);
    command.arg("--jsonl=r").current_dir(scratch.path(""));
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !scratch.path("called").exists() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(Duration::from_millis(200));
    Command::new("sh").args(["-c", "kill -TERM $0", &child.id().to_string()]).finish();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_eq!(scratch.text("r"), "");
}

#[cfg(target_os = "linux")]
#[test]
fn a_built_in_worker_does_not_outlive_a_killed_runner() {
    // The shell stands in for the runner. The worker's input stays open, as if it were not reading.
    let mut runner = Command::new("sh");
    runner.args(["-c", r#"exec 3<&0; "$0" worker cpu <&3 & wait"#]);
    runner
        .arg(env!("CARGO_BIN_EXE_kernproof-under-test"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut runner = runner.spawn().unwrap();
    let (_input, output) = (runner.stdin.take(), runner.stdout.take().unwrap());
    let mut lines = BufReader::new(output).lines();
    assert!(lines.next().unwrap().unwrap().contains("protocol"));
    runner.kill().unwrap();
    runner.wait().unwrap();
    let (sender, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(lines.count()));
    assert_eq!(ended.recv_timeout(Duration::from_secs(20)), Ok(0));
}

#[cfg(unix)]
#[test]
fn a_full_disk_keeps_the_results_so_far() {
    let scratch = Scratch::new();
    let run = scratch.run("--jsonl r");
    // A limit on the size of files fails a write halfway, as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 8; exec "$@""#, "sh"]);
    limited.arg(run.get_program()).args(run.get_args()).current_dir(scratch.path(""));
    limited
        .gpu("Acme X1", "570.86.10")
        .finish()
        .expect(2, &["cannot write", "results are kept in"]);
    assert!((1..CASES).contains(&read_lines(&scratch.path("r")).len()));
    #[cfg(target_os = "linux")]
    scratch.run("--jsonl r --resume --html /dev/full").finish().expect(2, &["No space", "7 of 7"]);
    scratch.run("--jsonl r --resume").finish().expect(0, &["7 pass"]);
    assert_eq!(read_lines(&scratch.path("r")).len(), CASES);
}

#[test]
fn a_lost_device_ends_the_run_and_keeps_the_results_so_far() {
    let scratch = Scratch::new();
    let phrases = ["did not start again", "the GPU fell off the bus", "5 of 7 results are kept"];
    scratch.qualify("-o q").quirks("lose-device-f16").finish().expect(2, &phrases);
    assert_eq!(scratch.summary("q")["finished"], false);
    assert_eq!(scratch.verdicts("q"), ["qualified", "failed"]);
    for name in ["q/junit.xml", "q/summary.md", "q/index.html"] {
        assert!(scratch.text(name).contains("unfinished: it has 5 of 7 results"), "{name}");
    }
}
