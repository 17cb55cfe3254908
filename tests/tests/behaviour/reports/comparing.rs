//! `report diff`, and reading reports back.

use kernproof_tests::{Run, read_lines};
use rstest::rstest;
use serde_json::Value;

use super::Machine;
use crate::Scratch;

/// One line of each status and of each kind of diagnosis, as release 0.1.0 wrote them.
const FIRST_RELEASE: &str = include_str!("../../../data/report-of-0.1.0.jsonl");

#[test]
fn diff_shows_what_broke_was_mended_and_moved() {
    let scratch = Scratch::new();
    scratch.run("--jsonl a").quirks("one-nan@1").finish().expect(1, &["1 wrong"]);
    scratch.run("--jsonl b").gpu("Acme X1", "580.1").quirks("one-nan@2,truncate-output@3").finish();
    let phrases = [
        "driver 570.86.10",
        "driver 580.1",
        "broke:\n    attention/3q1kv-d8/prefill-5/bf16/normal: pass -> wrong",
        "mended:\n    attention/3q1kv-d8/prefill-3/bf16/normal: wrong -> pass",
        "moved toward the limit:\n    attention/3q1kv-d8/prefill-7/bf16/normal: ",
        "1 broke, 1 mended, 1 moved",
        "4 unchanged",
    ];
    scratch.report("diff a b").finish().expect(1, &phrases);
    scratch.report("diff b a --threshold 0.9").finish().expect(1, &["1 mended, 0 moved"]);
    scratch.report("diff a a").finish().expect(0, &["1 still failing, 6 unchanged"]);
}

#[test]
fn a_case_that_is_now_skipped_is_not_mended() {
    let scratch = Scratch::new();
    scratch.qualify("-o a").quirks("fail-f16").finish().expect(1, &[]);
    scratch.qualify("-o b").quirks("refuse-f16").finish().expect(0, &[]);
    let phrases = ["0 mended", "2 no longer judged", "lost coverage: B judges 2 of A's 7 cases"];
    scratch.report("diff a b").finish().expect(0, &phrases);
    scratch.report("diff a b --deny-lost-coverage").finish().expect(1, &phrases);
    scratch.report("diff b b --deny-lost-coverage").finish().expect(0, &[]);
}

#[test]
fn a_weaker_declaration_is_lost_coverage() {
    let scratch = Scratch::new();
    for (name, precision) in [("a", "{}"), ("b", r#"{"p": "e5m2"}"#)] {
        let mut run = crate::run(
            &["attention/3q1kv-d8/prefill-9/f16/normal"],
            &crate::model("plain", precision),
        );
        run.arg("--jsonl").arg(scratch.path(name)).finish().expect(0, &[]);
    }
    let phrases = ["1 judged less strictly", "smallest error caught"];
    scratch.report("diff a b --deny-lost-coverage").finish().expect(1, &phrases);
    scratch.report("diff b a --deny-lost-coverage").finish().expect(0, &[]);
}

#[test]
fn a_report_that_is_torn_within_a_character_is_only_cut_off() {
    let scratch = Scratch::new();
    scratch.file("a", &FIRST_RELEASE.as_bytes()[..=FIRST_RELEASE.find('±').unwrap()]);
    scratch.report("merge a").finish().expect(2, &["a:2: the report is cut off in this line"]);
}

#[test]
fn a_report_of_the_first_release_opens_whole() {
    fn is_within(old: &Value, new: &Value) -> bool {
        match (old, new) {
            (Value::Object(old), _) => old.iter().all(|(key, old)| is_within(old, &new[key])),
            (Value::Array(old), Value::Array(new)) => {
                old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
            }
            _ => old == new,
        }
    }
    let scratch = Scratch::new();
    let old = read_lines(&scratch.file("old", FIRST_RELEASE));
    scratch.report("merge old -o new --html page").finish().expect(1, &[]);
    let new = read_lines(&scratch.path("new"));
    assert!(is_within(&old.into(), &new.into()));
    assert!(scratch.text("page").contains("window-one-too-wide"));
    scratch.report("diff old new").finish().expect(0, &["0 broke, 0 mended"]);
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[rstest]
#[case::bom_and_crlf(format!("\u{feff}{}", FIRST_RELEASE.replace('\n', "\r\n")).into())]
#[case::blank_lines(FIRST_RELEASE.replace('\n', " \n\n").into())]
#[case::cr_alone(FIRST_RELEASE.replace('\n', "\r").into())]
#[case::no_last_newline(FIRST_RELEASE.trim_end().into())]
#[case::powershell(utf16(FIRST_RELEASE))]
fn a_report_is_read_as_people_save_it(#[case] bytes: Vec<u8>) {
    let scratch = Scratch::new();
    let read = |bytes: &[u8]| {
        scratch.file("in", bytes);
        scratch.report("merge in -o out").finish().expect(1, &[]);
        scratch.text("out")
    };
    assert_eq!(read(&bytes), read(FIRST_RELEASE.as_bytes()));
}

#[rstest]
#[case(&FIRST_RELEASE[..FIRST_RELEASE.find('\n').unwrap() + 40], "b:2: the report is cut off in this line, after 1 results")]
#[case("", "b: the report has no results")]
#[case("PASS attention\n", "b:1: not JSON")]
#[case(r#"{"version": 2}"#, "b:1: `version` is 2; this kernproof reads 1")]
#[case(r#"{"id": "a", "op": "cast", "status": "passed"}"#, "did you mean `pass`?")]
#[case(
    r#"{"id": "a", "op": "cast", "status": "pass", "outputs": [{"elements": "9"}]}"#,
    "`outputs[0].elements`"
)]
fn a_damaged_report_is_refused(#[case] text: &str, #[case] phrase: &str) {
    let scratch = Scratch::new();
    scratch.file("a", FIRST_RELEASE);
    scratch.file("b", text);
    scratch.report("diff a b").finish().expect(2, &[phrase]);
    scratch.report("merge b").finish().expect(2, &[phrase]);
}
