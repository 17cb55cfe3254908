//! Shards, jobs, and runs that end early. However a run is cut up, its verdicts are the same.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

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
    assert!(!scratch.path("no").exists());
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
