//! The sweep of `full`, how it follows a kernel, and the checks between the requests of a batch.

use kernproof_tests::{Finished, Run, kernproof};
use serde_json::Value;

use crate::{Scratch, model, run};

fn sweep(op: &str, backend: &str, flags: &[&str]) -> Finished {
    run(&[op], backend).args(["--tier", "full"]).args(flags).report()
}

fn swept(run: &Finished) -> Vec<&Value> {
    run.records.iter().filter(|record| record["sweep"] == true).collect()
}

fn id(record: &Value) -> &str {
    record["id"].as_str().unwrap()
}

#[test]
fn cpu_passes_a_share_of_every_sweep() {
    let flags = ["--tier", "full", "--shard", "1/12", "--deny-unsupported"];
    let run = run(&[], "cpu").args(flags).report().expect(0, &["cases are the sweep"]);
    assert!(swept(&run).len() > 1500);
}

#[test]
fn list_names_what_a_kernel_that_serves_everything_runs() {
    let list = |flags: &[&str]| kernproof!("list", "nm_sparsify").args(flags).finish().stdout;
    let run = sweep("nm_sparsify", "cpu", &[]).expect(0, &[]);
    let ids = Vec::from_iter(run.records.iter().map(id));
    assert_eq!(Vec::from_iter(list(&["--tier", "full"]).lines()), ids);
    let listed = list(&["--tier", "full", "--no-sweep"]).lines().count();
    assert_eq!(listed + swept(&run).len(), ids.len());
    assert!(swept(&run).len() > 100);

    let alone = crate::run(&[ids[listed]], "cpu").args(["--tier", "full"]).report().expect(0, &[]);
    assert_eq!(alone.records.len(), 1);
    assert_eq!(alone.records[0]["outputs"], run.records[listed]["outputs"]);
    kernproof!("list", "nm_sparsify/*.zeros/*").finish().expect(2, &["try --tier full"]);
}

#[test]
fn what_a_kernel_refuses_or_a_flag_skips_is_replaced_not_dropped() {
    let op = "merge_attention_states/*-d46/*";
    let backend = model("refuse-f16,-last_out,-last_lse", "{}");
    let run = sweep(op, &backend, &["--skip-tag", "fenced"]).expect(0, &[]);
    let swept = swept(&run);
    assert!(swept.len() >= 20, "{}", swept.len());
    for record in swept {
        assert_eq!(record["status"], "pass", "{record}");
        let is_left_out = |word: &str| !id(record).contains(word);
        assert!(["/f16", "/fenced", "/last-apart"].into_iter().all(is_left_out), "{record}");
    }
}

#[test]
fn an_input_that_came_later_goes_only_to_a_kernel_that_knows_of_it() {
    let id = "merge_attention_states/2q1kv-d64/prefill-3/bf16/last-apart/normal";
    let older = model("-last_out,-last_lse", "{}");
    run(&[id], &older).finish().expect(2, &["the kernel ignores `last_apart`"]);
    run(&[id], &model("", "{}")).finish().expect(0, &["1 pass"]);
}

#[test]
fn a_sweep_that_keeps_killing_the_worker_is_given_up() {
    let run = sweep("nm_sparsify", &model("abort-f16", "{}"), &[]);
    let run = run.expect(1, &["not run: the worker died in 20 earlier cases"]);
    assert_eq!(swept(&run).iter().filter(|record| record["status"] == "crash").count(), 20);
}

#[test]
fn a_pass_in_the_sweep_is_never_unexpected() {
    let scratch = Scratch::new();
    let entry = "version = 1\n[[failure]]\ncase = 'nm_sparsify/*.zeros/*'\nreason = 'bug 7'";
    let known = scratch.file("known.toml", entry);
    let run = sweep("nm_sparsify", "cpu", &["--known-failures", known.to_str().unwrap()]);
    assert_eq!(run.expect(0, &[]).stderr, "");
}

#[test]
fn a_fault_in_many_cases_is_one_entry_of_the_page() {
    let scratch = Scratch::new();
    let page = scratch.path("page.html");
    let filter = "merge_attention_states/4q2kv-*/f32/*";
    let run = sweep(filter, &model("three-percent", "{}"), &["--html", page.to_str().unwrap()]);
    let run = run.expect(1, &["all have: f32"]);
    let page = std::fs::read_to_string(page).unwrap();
    let shown = swept(&run).into_iter().filter(|record| page.contains(id(record))).count();
    assert!(swept(&run).len() > 20 && (1..=3).contains(&shown), "{shown}");
    assert!(page.contains("(sweep)") && page.contains("The JSONL report has the other"));
}

#[test]
fn a_geometry_that_fails_only_in_the_sweep_is_not_qualified() {
    let scratch = Scratch::new();
    let verdicts = |quirks: &str, flags: &[&str]| {
        let mut command = kernproof!("qualify", "rope", "--repeat=1", "-o", scratch.path("q"));
        command.args(["--backend", &model(quirks, "{}")]).args(flags).finish();
        let text = std::fs::read_to_string(scratch.path("q/qualification.json")).unwrap();
        let summary: Value = serde_json::from_str(&text).unwrap();
        let cells = &summary["backends"][0]["operations"]["rope"];
        ["(sweep)", "4q2kv-d128"].map(|name| cells[name]["verdict"].as_str().unwrap().to_owned())
    };
    assert_eq!(verdicts("", &[]), ["qualified", "qualified"]);
    assert_eq!(verdicts("", &["--no-sweep"]), ["not-covered", "qualified"]);
    assert_eq!(verdicts("fail-without-tokens", &[]), ["failed", "failed"]);
}

#[test]
fn a_nan_that_reaches_another_request_is_wrong() {
    let id = "attention/2q1kv-d64/batch-3x2of9/bf16/paged4/values=q+k+v.nan/normal";
    run(&[id], &model("cpu", "{}")).finish().expect(0, &["1 pass"]);
    let phrases = ["with NaN in the request of tokens 2..4, others are wrong", "nan-request"];
    run(&[id], &model("cpu,nan-spreads", "{}")).finish().expect(1, &phrases);
}

#[test]
fn batch_invariance_is_a_property_and_no_failure() {
    let id = "attention/2q1kv-d64/decode-3from70/f32/paged16/normal";
    for (quirks, is_invariant, phrase) in [
        ("cpu", true, "batch-invariant: attention, in 1 cases"),
        (
            "cpu,last-bit-in-batches",
            false,
            "not batch-invariant: attention: a request gives other bits",
        ),
    ] {
        let mut command = run(&[id], &model(quirks, "{}"));
        assert_eq!(command.report().records[0]["batch_invariant"], Value::Null);
        let run = run(&[id], &model(quirks, "{}")).arg("--batch-invariant").report();
        assert_eq!(run.expect(0, &[phrase]).records[0]["batch_invariant"], is_invariant);
    }
}
