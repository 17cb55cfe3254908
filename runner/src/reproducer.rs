//! Writes a failing call as one Python script that needs PyTorch, but not kernproof.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kernproof_cases::{Case, Instance};
use kernproof_reference::{Expected, Rule, Scope};
use serde_json::{Value, json};

use crate::python;
use crate::report::Record;
use crate::worker::Worker;

const ADAPTER_MARK: &str = "# ADAPTER\n";
const DATA_MARK: &str = "\"DATA\"";
const LINE_WIDTH: usize = 96;

/// `instance` holds the memory before the step that failed.
pub fn script(
    worker: &Worker,
    case: &Case,
    record: &Record,
    instance: &Instance,
) -> Result<String> {
    let call = &instance.calls[record.steps_run - 1];
    let op = call.op.as_str();
    let (adapter, function) =
        match worker.declarations.of(op).and_then(|declared| declared.source.clone()) {
            Some((file, function)) => (
                std::fs::read_to_string(&file).with_context(|| format!("cannot read {file}"))?,
                function,
            ),
            None => (
                python::source("_through_eval.py")?.replace("OPERATION", op),
                "through_eval".to_owned(),
            ),
        };

    let mut scope = Scope::default();
    (scope.precision, scope.max_tokens) = (record.precision.clone(), case.judged_tokens());
    let mut blob = Vec::new();
    let mut buffers = BTreeMap::new();
    for view in call.inputs.values().chain(call.outputs.values()) {
        let buffer = &instance.memory.buffers()[view.buffer];
        buffers.entry(view.buffer).or_insert_with(|| {
            let extents = buffer.extents().iter();
            let extents = extents.map(|extent| {
                json!([extent.start, append(&mut blob, &buffer.bytes()[extent.clone()])])
            });
            json!({"bytes": buffer.bytes().len(), "extents": extents.collect::<Vec<_>>()})
        });
    }
    // The outputs that failed; if the call never got that far, those that are required.
    let described = call.describe_outputs(&instance.memory)?;
    let judged = |expected: &&Expected| match record
        .verdict
        .outputs
        .iter()
        .rfind(|m| m.op == op && m.name == expected.name)
    {
        Some(measure) => measure.fails(),
        None => described.iter().any(|output| output.name == expected.name && !output.optional),
    };
    let expected = call.expect(&instance.memory, &scope)?;
    let checks: Vec<Value> =
        expected.iter().filter(judged).map(|expected| check(expected, record, &mut blob)).collect();

    let header = json!({
        "op": op,
        "function": function,

        "backend": worker.name.to_string(),
        "params": call.params,
        "inputs": call.inputs,
        "outputs": call.outputs,
        "buffers": buffers,
        "checks": checks,
    });
    let mut packed = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(&[header.to_string().as_bytes(), b"\n", &blob].concat())?;
    let data = BASE64_STANDARD.encode(packed.finish()?);
    let data: Vec<_> = data.as_bytes().chunks(LINE_WIDTH).map(String::from_utf8_lossy).collect();

    let template = python::source("_reproducer.py")?.replacen(
        DATA_MARK,
        &format!("\"\"\"\n{}\n\"\"\"", data.join("\n")),
        1,
    );
    let (before, after) =
        template.split_once(ADAPTER_MARK).context("the template has no place for the adapter")?;
    let helpers = match adapter.to_lowercase().contains("sequence") {
        true => {
            python::source("_sequences.py")?.to_owned()
                + "\n\nvars(_stand_in).update(Sequence=Sequence, sequences=sequences)"
        }
        false => String::new(),
    };
    // Python takes these only at the top of a file.
    let (futures, adapter): (Vec<&str>, Vec<&str>) = adapter
        .trim_start_matches('\u{feff}')
        .lines()
        .partition(|line| line.starts_with("from __future__ import"));
    let (summary, futures, adapter) =
        (summary(case, record)?, futures.join("\n"), adapter.join("\n"));
    Ok(format!("{summary}{futures}\n{before}{helpers}\n\n{adapter}\n\n{after}"))
}

/// Adds bytes to the blob, and returns their start and length there.
fn append(blob: &mut Vec<u8>, bytes: &[u8]) -> (usize, usize) {
    blob.extend(bytes);
    (blob.len() - bytes.len(), bytes.len())
}

fn check(expected: &Expected, record: &Record, blob: &mut Vec<u8>) -> Value {
    let measure = record.verdict.outputs.iter().rfind(|measure| measure.name == expected.name);
    if expected.rule == Rule::Invariant {
        // The rule cannot travel, so the script looks for the row that broke it.
        let broken = measure.and_then(|measure| measure.broken.as_ref()).map(|broken| {
            let row: Vec<u8> = broken.row.iter().flat_map(|x| x.to_le_bytes()).collect();
            json!({"start": broken.start, "row": append(blob, &row), "finding": broken.finding})
        });
        return json!({"name": expected.name, "broken": broken});
    }
    let floats = |field: fn(&kernproof_reference::Element) -> f32| -> Vec<u8> {
        expected.elements.iter().flat_map(|element| field(element).to_le_bytes()).collect()
    };
    let values: Vec<u8> =
        expected.elements.iter().flat_map(|element| element.value.to_le_bytes()).collect();
    // Sigmas are needed only where the RMS alone is at fault.
    let rms = measure.filter(|measure| measure.outside == 0).map(|measure| measure.rms_limit);
    json!({
        "name": expected.name,
        "starts": expected.starts,
        "nan_is_free": matches!(expected.rule, Rule::Budget { .. }),
        "values": append(blob, &values),
        "bounds": append(blob, &floats(|element| element.bound)),
        "rms": rms.map(|limit| json!({"limit": limit, "sigmas": append(blob, &floats(|element| element.sigma))})),
    })
}

/// Comment lines that say what the script shows.
fn summary(case: &Case, record: &Record) -> Result<String> {
    let settings =
        case.settings_table()?.into_iter().map(|(key, value)| format!("{key} = {value}\n"));
    let text = format!(
        "{}\n{}",
        settings.collect::<String>(),
        crate::report::printable(&record.describe())
    );
    Ok(text.lines().map(|line| format!("# {line}").trim_end().to_owned() + "\n").collect())
}
