//! Results of an edited kernel are never mixed with earlier ones.
#![cfg(unix)]

use kernproof_tests::{Finished, Run, read_lines};
use rstest::rstest;

use crate::Scratch;

/// It refuses every call, and dies in the first if there is a file named `edit`, which it runs.
const WORKER: &str = r#"cat greeting; echo started >>"$1"
while read -r call; do
    test -e edit && . ./edit && rm edit && exit 1
    echo '{"status": "unsupported", "reason": "no"}'
done
"#;

fn with_greeting(keys: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.file("worker.sh", WORKER);
    scratch.file("greeting", format!("{{\"protocol\": 1{keys}}}\n"));
    scratch
}

fn run(scratch: &Scratch, arguments: &str) -> Finished {
    let mut command = crate::run(&["mla_page_bytes"], "exec:sh worker.sh starts.log");
    command.arg("--deny-unsupported").args(arguments.split(' '));
    command.current_dir(scratch.path("")).finish()
}

const DECLARED: &str = r#", "operations": {"mla_page_bytes": {"precision": {"p": "f16"}}}"#;

#[rstest]
#[case::script("", "echo '# edited' >>worker.sh", "its code has changed")]
#[case::own(r#", "fingerprint": "aa""#, "sed -i.old s/aa/bb/ greeting", "its code has changed")]
#[case::declarations(DECLARED, "sed -i.old s/f16/e4m3/ greeting", "its declarations have changed")]
fn an_edit_is_refused(#[case] keys: &str, #[case] edit: &str, #[case] phrase: &str) {
    let scratch = with_greeting(keys);
    run(&scratch, "--shard 1/2 --jsonl a").expect(1, &[]);
    run(&scratch, "--shard 1/2 --jsonl a --resume").expect(1, &["1 of 1 results are kept"]);

    scratch.file("edit", edit);
    run(&scratch, "--jsonl whole").expect(2, &[phrase, "since the run began", "1 of 2 results"]);
    run(&scratch, "--shard 1/2 --jsonl a --resume").expect(2, &["cannot resume", phrase]);
    run(&scratch, "--shard 2/2 --jsonl b").expect(1, &[]);
    scratch.report("merge a b").finish().expect(2, &["cannot be joined", phrase]);
}

#[test]
fn a_report_without_a_fingerprint_resumes_and_merges() {
    let scratch = with_greeting("");
    let keep_first_line_as_released = |name: &str| {
        let mut line = read_lines(&scratch.path(name)).remove(0);
        line["run"].as_object_mut().unwrap().remove("fingerprints").unwrap();
        scratch.file(name, format!("{line}\n"));
    };
    run(&scratch, "--jsonl whole");
    keep_first_line_as_released("whole");
    run(&scratch, "--jsonl whole --resume").expect(1, &["1 of 2 results", "has no fingerprint"]);
    scratch.report("merge whole --deny-unsupported").finish().expect(1, &["2 unsupported"]);

    run(&scratch, "--shard 1/2 --jsonl a");
    run(&scratch, "--shard 2/2 --jsonl b");
    keep_first_line_as_released("a");
    let mut merge = scratch.report("merge a b -o c --deny-unsupported");
    merge.finish().expect(1, &["a has no fingerprint", "2 unsupported"]);
    assert!(!scratch.text("c").contains("fingerprints"));
}
