//! What `qualify` writes, and when it may say "qualified".

use kernproof_tests::{Run, read_lines};
use rstest::rstest;
use serde_json::json;

use super::{CASES, GEOMETRIES, Machine};
use crate::Scratch;

#[test]
fn the_folder_says_what_ran_where_and_what_can_be_trusted() {
    let scratch = Scratch::new();
    let mut command = scratch.qualify("-o q --backend cpu");
    command
        .quirks("fail-f16")
        .finish()
        .expect(1, &["1 qualified, 1 failed", "2 qualified, 0 failed"]);
    assert_eq!(scratch.verdicts("q"), ["qualified", "failed"]);

    let summary = scratch.summary("q");
    let hardware = json!({"vendor": "acme", "name": "Acme X1", "driver": "570.86.10",
                          "compiler": "acmec 2.1", "software": false});
    assert_eq!(summary["backends"][0]["hardware"], hardware);
    assert_eq!(summary["run"]["kernproof"], env!("CARGO_PKG_VERSION"));
    assert_eq!((&summary["run"]["repeat"], &summary["finished"]), (&json!(3), &json!(true)));
    let cpu = &summary["backends"][1]["operations"];
    assert_eq!(cpu["attention"][GEOMETRIES[1]]["verdict"], "qualified");
    assert_eq!(cpu["attention"]["inkling-global"]["verdict"], "not-covered");
    assert!(cpu.get("plan_kv_cache").is_none(), "it runs on no device");

    assert_eq!(read_lines(&scratch.path("q/results.jsonl")).len(), 2 * CASES);
    for name in ["junit.xml", "summary.md", "index.html"] {
        let text = scratch.text(&format!("q/{name}"));
        let suite = summary["run"]["suite"].as_str().unwrap();
        for fact in ["Acme X1", "570.86.10", "acmec 2.1", suite, "illegal address", "--repeat 3"] {
            assert!(text.contains(fact), "{name} lacks {fact}");
        }
    }
}

#[rstest]
#[case::lower_tier("attention/3q1kv-d8 --tier smoke", "", 0)]
#[case::filter("attention/[35]q1kv-d8/prefill-[35]/bf16/*", "", 0)]
#[case::shard("attention/[35]q1kv-d8/* --shard 1/4", "", 0)]
#[case::unsupported("attention/5q1kv-d8", "refuse-f16", 0)]
#[case::all_unsupported("attention/5q1kv-d8", "refuse", 2)]
fn skipping_never_qualifies(#[case] arguments: &str, #[case] quirks: &str, #[case] code: i32) {
    let scratch = Scratch::new();
    scratch.command("qualify", arguments).quirks(quirks).finish().expect(code, &[": 0 qualified"]);
    assert_eq!(scratch.verdicts("qualification"), ["not-covered"; 2]);
}

#[rstest]
#[case("attention/3q1kv-d8/prefill-9/bf16/normal")]
#[case("attention/3q1kv-d8 --set page_size=16")]
fn no_other_case_stands_in_for_a_listed_one(#[case] arguments: &str) {
    Scratch::new().command("qualify", arguments).finish().expect(2, &["not in the tier full"]);
}

#[test]
fn the_hash_of_the_suite_follows_what_its_ids_stand_for() {
    let hash = |head_size: usize| {
        let scratch = Scratch::new();
        let suite = format!(
            "version = 1\n[geometry.mine]\nq_heads = 2\nhead_size = {head_size}\n\
             [[cases]]\nids = ['attention/mine/prefill-3/f16/normal']"
        );
        scratch.file("mine.toml", suite);
        let run = scratch.command("run", "attention/mine --cases mine.toml").report();
        run.expect(0, &[]).records[0]["run"]["suite"].clone()
    };
    let hashes = [8, 8, 16].map(hash);
    assert!(hashes[0] == hashes[1] && hashes[1] != hashes[2]);
}

#[rstest]
#[case("zeros@3", "wrong", "right in run 1 and failed in run 3")]
#[case("zeros@1", "wrong", "right in run 2 and failed in run 1")]
#[case("fail-f16@2", "crash", "right in run 1 and failed in run 2")]
fn repeats_expose_a_race(#[case] quirk: &str, #[case] status: &str, #[case] phrase: &str) {
    let scratch = Scratch::new();
    let mut command = scratch.command("qualify", "attention/5q1kv-d8/prefill-3/f16/normal -o q");
    command.quirks(quirk).finish().expect(1, &["intermittent", phrase]);
    assert_eq!(read_lines(&scratch.path("q/results.jsonl"))[0]["status"], status);
    assert_eq!(scratch.verdicts("q")[1], "failed");
}

#[test]
fn other_bits_within_the_budget_are_noted_and_pass() {
    let scratch = Scratch::new();
    let mut command = scratch.command("run", "attention/3q1kv-d8 --repeat 2");
    let run = command.quirks("nudged-scores@2").report().expect(0, &["2 pass"]);
    assert_eq!(
        [&run.records[0]["varies"], &run.records[1]["varies"]],
        [&json!(true), &json!(null)]
    );
}
