//! Cases beyond the fixed suites: `fuzz`, `shrink` and `run --seeds`.

use kernproof_cases::{Catalog, Space};
use kernproof_tests::{Finished, Run, kernproof};
use rstest::rstest;

use crate::{Scratch, model};

fn fuzz(scratch: &Scratch, backend: &str, arguments: &str) -> Finished {
    let mut command = kernproof!("fuzz", "--backend", backend, "-o", scratch.path("found"));
    command.args(arguments.split(' ')).finish()
}

#[test]
fn every_space_has_legal_draws_beyond_the_suites() {
    let catalog = Catalog::load(&[]).unwrap();
    let spaces = Space::all().unwrap();
    let listed = kernproof_golden::embedded().unwrap();
    for space in &spaces {
        let is_new = |id: String| {
            !listed.contains_key(&id)
                && catalog.unlisted(&id).is_ok_and(|case| case.build(0).is_ok())
        };
        assert!((0..60).map(|seed| space.draw(seed)).any(is_new), "{}", space.draw(0));
    }
}

#[test]
fn a_right_kernel_leaves_no_files() {
    let scratch = Scratch::new();
    fuzz(&scratch, "cpu", "merge_attention_states moe_route --draws 40")
        .expect(0, &[" pass, 0 failed"]);
    assert!(!scratch.path("found").exists());
}

#[test]
fn fuzzing_ends_when_the_time_is_up() {
    fuzz(&Scratch::new(), "cpu", "cast --minutes 0.01").expect(0, &[" pass, 0 failed"]);
}

#[test]
fn a_failure_is_shrunk_to_a_case_file_that_fails_again() {
    let scratch = Scratch::new();
    let wrong = model("renormalize=false", "{}");
    fuzz(&scratch, &wrong, "moe_route --fail-fast").expect(1, &["renormalize-ignored", "1 failed"]);
    for (backend, code) in [(wrong.as_str(), 1), ("cpu", 0)] {
        let mut again = kernproof!("run", "*/shrunk*", "--cases", scratch.path("found/case.toml"));
        assert_eq!(again.args(["--backend", backend]).report().expect(code, &[]).records.len(), 1);
    }
}

#[test]
fn fuzzing_goes_on_past_failures_and_saves_one_of_each_kind() {
    let scratch = Scratch::new();
    let wrong = model("renormalize=false,routed_scale=1.0", "{}");
    let arguments = "moe_route --draws 150 --jobs 2 --shrink-time 2";
    let run = fuzz(&scratch, &wrong, arguments);
    let run =
        run.expect(1, &["failures by cause", "x renormalize-ignored", "x routed-scale-ignored"]);
    let counts = run.stdout.lines().last().unwrap().split(' ').flat_map(str::parse::<usize>);
    assert_eq!(counts.sum::<usize>(), 150);
    assert!(scratch.path("found/case.toml").exists() && scratch.path("found/2/case.toml").exists());
}

#[test]
fn a_known_failure_is_counted_and_fails_nothing() {
    let scratch = Scratch::new();
    let entry = "version = 1\n[[failure]]\ncase = '*renormalize*'\nreason = 'bug 7'";
    let known = scratch.file("known.toml", entry);
    let arguments = format!("moe_route --draws 60 --known-failures {}", known.display());
    fuzz(&scratch, &model("renormalize=false", "{}"), &arguments)
        .expect(0, &["x known: bug 7", " 0 failed"]);
}

#[test]
fn draws_keep_to_what_a_kernel_serves() {
    let run = fuzz(&Scratch::new(), &model("refuse-f16", "{}"), "nvfp4_qdq --draws 200");
    let counts = run.expect(0, &[]).stdout.lines().last().unwrap().to_owned();
    let passed: usize = counts.split(' ').next().unwrap().parse().unwrap();
    assert!(passed > 180, "{counts}");
}

#[test]
fn experts_that_write_nothing_shrink_to_one_tiny_expert() {
    let scratch = Scratch::new();
    let id = "fused_moe/e12-top3-h272-n144/tokens-3/f16/unquantized/dropped/normal";
    let mut command =
        kernproof!("shrink", id, "--backend", model("write-nothing", "{}"), "-o", scratch.path(""));
    command.finish().expect(0, &["in_features = 1\n", "out_features = 1\n", "num_experts = 1,"]);
    assert!(scratch.path("repro.py").metadata().unwrap().len() < 20_000);
}

#[test]
fn a_kernel_that_refuses_every_draw_has_not_passed() {
    fuzz(&Scratch::new(), &model("refuse", "{}"), "cast --draws 5").expect(2, &["0 pass"]);
}

#[rstest]
#[case("atention", "did you mean `attention`?")]
#[case("cast --minutes 0", "must be above 0")]
#[case("cast --minutes nan", "must be above 0")]
#[case("cast --set pagesize=4", "did you mean `page_size`?")]
fn bad_arguments_are_refused(#[case] arguments: &str, #[case] phrase: &str) {
    fuzz(&Scratch::new(), "cpu", arguments).expect(2, &[phrase]);
}

#[test]
fn each_seed_has_its_own_line_and_rerun_command() {
    let mut command =
        crate::run(&["attention/2q1kv-d64/prefill-4/bf16/normal"], &model("zeros", "{}"));
    let run = command.args(["--seed=5", "--seeds=3"]).report().expect(1, &["3 wrong"]);
    for (record, seed) in run.records.iter().zip(5..) {
        assert_eq!(record["seed"], seed);
        assert!(record["rerun"].as_str().unwrap().contains(&format!("--seed {seed}")), "{record}");
    }
}
