//! Tests of the product as its users meet it.

mod bad_cases;
mod bad_tensors;
mod commands;
mod coverage;
mod deriving;
mod diagnosis;
mod lossy;
mod verdict;
mod workers;

use std::path::PathBuf;
use std::process::Command;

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
