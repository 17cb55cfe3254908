//! Tests of the product as its users meet it.

mod additions;
mod arithmetic;
mod attribution;
mod bad_cases;
mod bad_layer_calls;
mod bad_recurrences;
mod bad_tensors;
mod bad_weights;
mod commands;
mod confusions;
mod coverage;
mod deriving;
mod diagnosis;
mod exports;
mod fuzzing;
mod garbled;
mod layers;
mod linear;
mod lossy;
mod models;
mod pages;
mod public_paths;
mod reports;
mod sparse;
mod stand_in;
mod sweep;
mod verdict;
mod workers;

use std::path::PathBuf;
use std::process::Command;

use kernproof_cases::{Catalog, Instance, Tier};
use kernproof_tests::{Finished, Run, kernproof};

/// A folder that lasts as long as the value.
struct Scratch(tempfile::TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }
}

/// A command that runs just these ids.
fn run(ids: &[&str], backend: &str) -> Command {
    let mut command = kernproof!("run", "--backend", backend);
    command.args(ids);
    command
}

/// The back end of `model-worker`.
fn model(quirks: &str, precision: &str) -> String {
    format!("exec:{}", shell_words::join([env!("CARGO_BIN_EXE_model-worker"), quirks, precision]))
}

fn run_model(id: &str, quirks: &str, precision: &str) -> Finished {
    run(&[id], &model(quirks, precision)).report()
}

/// A back end in the shell that gives this result for every call without tensors.
fn planner(result: &str) -> String {
    let script = r#"echo '{"protocol": 1}'; while read -r call; do echo "{\"status\": \"done\", \"result\": $0}"; done"#;
    format!("exec:{}", shell_words::join(["sh", "-c", script, result]))
}

/// A back end in the shell that is right about calls without tensors. It runs the two commands before
/// and after each reply, and keeps a file in the current folder.
fn shell_worker(before: &str, after: &str) -> String {
    let reply = r#"printf '%s\n' "$call" >$$.jsonl; echo "{\"status\": \"done\", \"result\": $("$0" eval $$.jsonl)}""#;
    let script = format!(
        "echo '{{\"protocol\": 1}}'; while read -r call; do\n{before}\n{reply}\n{after}\ndone; true"
    );
    let words = ["sh", "-c", &script, env!("CARGO_BIN_EXE_kernproof-under-test")];
    format!("exec:{}", shell_words::join(words))
}

/// Runs the command that a line of a report gives for its case.
fn rerun(scratch: &Scratch, record: &serde_json::Value) -> Finished {
    let words = shell_words::split(record["rerun"].as_str().unwrap()).unwrap();
    Command::new(&words[0]).args(&words[1..]).current_dir(scratch.path("")).report()
}

fn build(id: &str) -> Instance {
    Catalog::load(&[]).unwrap().select(&[id.into()], Tier::Smoke).unwrap()[0].build(0).unwrap()
}
