//! Writes the files that are derived from the operations' descriptions.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use kernproof::AtomicFile;
use kernproof_reference::Operation;
use kernproof_reference::planners::sparse::lowering::SparseConfig;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::reference_page;

const MANIFEST_VERSION: u32 = 1;

pub fn update(root: &Path, check: bool) -> Result<ExitCode> {
    let written = || SchemaSettings::draft2020_12().for_serialize().into_generator();
    let operations: Vec<Value> = Operation::all().iter().map(describe).collect();
    let pretty = |value: Value| format!("{value:#}\n");
    let files = [
        ("docs/reference.md", reference_page::render(&operations)),
        ("schemas/cases.schema.json", pretty(kernproof_cases::suite_schema().into())),
        (
            "schemas/report.schema.json",
            pretty(written().into_root_schema_for::<kernproof::Record>().into()),
        ),
        (
            "schemas/qualification.schema.json",
            pretty(written().into_root_schema_for::<kernproof::Summary>().into()),
        ),
        (
            "schemas/model.schema.json",
            pretty(written().into_root_schema_for::<kernproof_cases::KernelList>().into()),
        ),
        (
            "schemas/sparse-config.schema.json",
            pretty(written().into_root_schema_for::<SparseConfig>().into()),
        ),
        (
            "schemas/manifest.json",
            pretty(json!({"version": MANIFEST_VERSION, "operations": operations})),
        ),
    ];
    let mut exit = ExitCode::SUCCESS;
    for (name, text) in files {
        let path = root.join(name);
        if std::fs::read_to_string(&path).is_ok_and(|old| old.replace('\r', "") == text) {
            println!("{name} is up to date");
        } else if check {
            println!("{name} has drifted; run `cargo xtask schema`");
            exit = ExitCode::FAILURE;
        } else {
            AtomicFile::write_whole(&path, text.as_bytes())?;
            println!("wrote {name}");
        }
    }
    Ok(exit)
}

/// An operation's entry in the manifest. Each parameter is a JSON Schema.
fn describe(op: &Operation) -> Value {
    let inline = |settings: SchemaSettings| -> SchemaGenerator {
        settings.with(|settings| settings.inline_subschemas = true).into()
    };
    let confusions = op
        .confusions()
        .iter()
        .map(|confusion| json!({"name": confusion.name, "kernel": confusion.explanation}));
    json!({
        "name": op.name(),
        "parameters": op.params_schema(&mut inline(SchemaSettings::draft2020_12())).get("properties"),
        "inputs": op.input_names(),
        "outputs": op.output_names(),
        "result": op.answer_schema(&mut inline(SchemaSettings::draft2020_12().for_serialize())),
        "confusions": confusions.collect::<Value>(),
    })
}
