//! Tests of the product as its users meet it.

mod bad_cases;
mod bad_tensors;
mod commands;
mod coverage;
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

    /// A command that runs just these ids, which need not be in a suite.
    fn run(&self, ids: &[&str], backend: &str) -> Command {
        let suite = self.file("suite.toml", format!("version = 1\n[[cases]]\nids = {ids:?}"));
        let mut command = kernproof!("run", "--cases", suite, "--backend", backend);
        command.args(ids);
        command
    }
}

/// The back end of `model-worker`.
fn model(quirks: &str, precision: &str) -> String {
    format!("exec:{}", shell_words::join([env!("CARGO_BIN_EXE_model-worker"), quirks, precision]))
}

fn run_model(id: &str, quirks: &str, precision: &str) -> Finished {
    Scratch::new().run(&[id], &model(quirks, precision)).report()
}
