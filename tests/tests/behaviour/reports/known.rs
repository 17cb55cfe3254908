//! Known failures.

use kernproof_tests::{Finished, Run};
use rstest::rstest;

use super::Machine;
use crate::{Scratch, model};

fn with_entry(keys: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.file("known.toml", format!("version = 1\n[[failure]]\nreason = 'bug 7'\n{keys}\n"));
    scratch
}

fn run(scratch: &Scratch, quirks: &str) -> Finished {
    scratch.run("--known-failures known.toml").quirks(quirks).report()
}

#[rstest]
#[case("", true)]
#[case("vendor = 'ACME'\ndevice = 'x1'\ndriver = '>=570, <570.100'\nstatus = 'crash'", true)]
#[case(&format!("backend = {:?}", model("plain", "{}")), true)]
#[case("backend = 'cuda'", false)]
#[case("vendor = 'amd'", false)]
#[case("device = 'X2'", false)]
#[case("driver = '>=570.100'", false)]
#[case("status = 'wrong'", false)]
fn every_key_must_match(#[case] keys: &str, #[case] matches: bool) {
    let run = run(&with_entry(&format!("case = '*/f16/*'\n{keys}")), "fail-f16");
    let (code, phrase) = if matches { (0, "2 known-failure") } else { (1, "2 crash") };
    run.expect(code, &["5 pass", phrase]);
}

#[test]
fn a_known_failure_that_passes_fails_the_run() {
    let run = run(&with_entry("case = '*/prefill-3/f16/*'"), "");
    let run = run.expect(1, &["UNEXPECTED-PASS", "known.toml:2", "--known-failures known.toml"]);
    assert_eq!(run.statuses()[3..6], ["pass", "unexpected-pass", "pass"]);
}

#[test]
fn a_known_failure_is_not_qualified() {
    let scratch = with_entry("case = '*/f16/*'");
    scratch.qualify("--known-failures known.toml -o q").quirks("fail-f16").finish().expect(0, &[]);
    assert_eq!(scratch.verdicts("q"), ["qualified", "failed"]);
    assert!(scratch.text("q/index.html").contains("bug 7"));
}

#[rstest]
#[case("case = 'cast'\nvendro = 'amd'", 2, "did you mean `vendor`?")]
#[case("case = 'cast'\nbackend = 'cdua'", 2, "did you mean `cuda`")]
#[case("case = 'cast'\ndriver = '570-580'", 2, "is not a version")]
#[case("case = 'cast'\ndriver = 570.80", 2, "expected a string")]
#[case("case = 'cast'\nstatus = 'pass'", 2, "expected wrong, crash or timeout")]
#[case("case = ''", 2, "`case` is empty")]
#[case("", 2, "`case`")]
#[case("case = '*'\nvendor = 'amd'", 0, "cases, and hides any new fault")]
#[case("case = 'atention'", 0, "`atention` matches no case")]
fn a_bad_entry_is_named(#[case] keys: &str, #[case] code: i32, #[case] phrase: &str) {
    run(&with_entry(keys), "").expect(code, &["known.toml:", phrase]);
}
