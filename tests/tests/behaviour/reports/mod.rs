//! Qualification, and what is done with reports.

mod answers;
mod comparing;
mod conditions;
mod devices;
mod documents;
mod fingerprints;
mod known;
mod qualifying;
mod splitting;

use std::path::Path;
use std::process::Command;

use kernproof_tests::{kernproof, read_lines};
use serde_json::{Value, json};

use crate::{Scratch, model};

/// Geometries that no built-in suite has. Only the second has f16 cases.
const GEOMETRIES: [&str; 2] = ["3q1kv-d8", "5q1kv-d8"];
const SUITE: &str = r#"version = 1
[[cases]]
tier = "smoke"
ids = ["attention/3q1kv-d8/prefill-{3,5}/bf16/normal"]
[[cases]]
tier = "full"
ids = ["attention/3q1kv-d8/prefill-7/bf16/normal", "attention/5q1kv-d8/prefill-{3,5}/{bf16,f16}/normal"]
"#;
const CASES: usize = 7;

/// One back end, whose quirks and GPU can differ from run to run.
trait Machine {
    fn quirks(&mut self, quirks: &str) -> &mut Self;
    fn gpu(&mut self, name: &str, driver: &str) -> &mut Self;
}

impl Machine for Command {
    fn quirks(&mut self, quirks: &str) -> &mut Self {
        self.env("MODEL_QUIRKS", quirks)
    }

    fn gpu(&mut self, name: &str, driver: &str) -> &mut Self {
        self.env("MODEL_GPU", json!(["acme", name, driver, "acmec 2.1"]).to_string())
    }
}

impl Scratch {
    /// `run` or `qualify` on the model, in this folder, with `SUITE` and words split at spaces.
    fn command(&self, verb: &str, arguments: &str) -> Command {
        self.file("suite.toml", SUITE);
        let mut command = kernproof!(verb, "--cases=suite.toml", "--backend", model("plain", "{}"));
        command.current_dir(self.path("")).gpu("Acme X1", "570.86.10");
        command.args(arguments.split_whitespace());
        command
    }

    /// Runs all of `SUITE`.
    fn run(&self, arguments: &str) -> Command {
        self.command("run", &format!("attention/[35]q1kv-d8/* --tier=full {arguments}"))
    }

    fn qualify(&self, arguments: &str) -> Command {
        self.command("qualify", &format!("attention/[35]q1kv-d8/* {arguments}"))
    }

    fn report(&self, arguments: &str) -> Command {
        let mut command = kernproof!("report");
        command.current_dir(self.path("")).args(arguments.split_whitespace());
        command
    }

    fn text(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn summary(&self, folder: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{folder}/qualification.json"))).unwrap()
    }

    /// The verdicts of `GEOMETRIES`.
    fn verdicts(&self, folder: &str) -> [Value; 2] {
        let attention = &self.summary(folder)["backends"][0]["operations"]["attention"];
        GEOMETRIES.map(|geometry| attention[geometry]["verdict"].clone())
    }
}

/// A report's lines by id, without their times.
fn results(path: &Path) -> Vec<Value> {
    let mut lines = read_lines(path);
    lines.iter_mut().for_each(|line| line["seconds"] = Value::Null);
    lines.sort_by_key(|line| line["id"].to_string());
    lines
}
