//! Writes a failing call as one Python script that needs PyTorch, but not kernproof.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kernproof_cases::{Case, Instance};
use kernproof_judge::{accepted_types, forbids_nan, rms_threshold};
use kernproof_reference::call::Call;
use kernproof_reference::{Element, Expected, Memory, Output, Rule};
use serde_json::{Value, json};

use crate::python;
use crate::report::Record;
use crate::worker::{Adapter, Worker};

const LINE_WIDTH: usize = 96;
/// The files of the package that the script needs when the back end is not Python.
const CORE_FILES: [&str; 6] =
    ["__init__.py", "_invoke.py", "_load.py", "_registry.py", "_sequences.py", "_untested.py"];

/// The arrays that the script carries. The header names each by its start and length.
#[derive(Default)]
struct Blob(Vec<u8>);

/// `instance` holds the memory before the step that failed.
pub fn script(
    worker: &Worker,
    case: &Case,
    record: &Record,
    instance: &Instance,
) -> Result<String> {
    let call = &instance.calls[record.steps_run - 1];
    let (adapter, source) = adapter_of(worker, &call.op)?;
    let mut scope = case.scope();
    scope.precision = record.precision.clone();

    let mut blob = Blob::default();
    let outputs = call.describe_outputs(&instance.memory)?;
    let expected = call.expect(&instance.memory, &scope)?;
    let checks = outputs.iter().zip(&expected).map(|(one, own)| check(one, own, record, &mut blob));
    let checks = Vec::from_iter(checks);
    let package =
        adapter.package.iter().map(|file| Ok((format!("kernproof/{file}"), python::source(file)?)));
    let folder = adapter.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("."));
    let header = json!({
        "op": call.op,
        "params": call.params,
        "inputs": call.inputs,
        "outputs": call.outputs,
        "buffers": buffers(call, &instance.memory, &mut blob),
        "checks": checks,
        "package": package.collect::<Result<BTreeMap<_, _>>>()?,
        "module": adapter.module,
        "folder": folder.to_string_lossy(),
        "function": if adapter.function.is_empty() { String::new() } else { format!(":{}", adapter.function) },
        "metadata": {
            "case": json!({"op": call.op, "params": call.params}).to_string(),
            "declare": json!(scope.precision).to_string(),
        },
    });

    // Python takes these only at the top of a file.
    let (futures, source): (Vec<&str>, Vec<&str>) = source
        .trim_start_matches('\u{feff}')
        .lines()
        .partition(|line| line.starts_with("from __future__ import"));
    Ok([
        summary(case, record)? + &futures.join("\n"),
        python::source("_reproducer.py")?.to_owned(),
        format!("\n# THE KERNEL\n\n{}\n", source.join("\n")),
        format!("# DATA\n{}", as_comments(&header, &blob)?),
    ]
    .join("\n"))
}

/// Where the script finds the kernel, and the text that it holds of it.
fn adapter_of(worker: &Worker, op: &str) -> Result<(Adapter, String)> {
    let Some(adapter) = worker.adapter.clone() else {
        let source = python::source("_through_eval.py")?
            .replace("OPERATION", op)
            .replace("\"BACKEND\"", &json!(worker.name.to_string()).to_string());
        let package = CORE_FILES.map(str::to_owned).into();
        return Ok((Adapter { package, ..Adapter::default() }, source));
    };
    let source = match &adapter.file {
        Some(file) => std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {}", file.display()))?,
        None => format!("# It is imported from the module {}.", json!(adapter.module)),
    };
    Ok((adapter, source))
}

impl Blob {
    fn add(&mut self, bytes: &[u8]) -> (usize, usize) {
        self.0.extend(bytes);
        (self.0.len() - bytes.len(), bytes.len())
    }
}

fn buffers(call: &Call, memory: &Memory, blob: &mut Blob) -> BTreeMap<usize, Value> {
    let mut buffers = BTreeMap::new();
    for view in call.inputs.values().chain(call.outputs.values()) {
        let buffer = &memory.buffers()[view.buffer];
        buffers.entry(view.buffer).or_insert_with(|| {
            let extents = buffer.extents().iter();
            let extents =
                extents.map(|at| json!([at.start, blob.add(&buffer.bytes()[at.clone()])]));
            json!({"bytes": buffer.bytes().len(), "extents": Vec::from_iter(extents)})
        });
    }
    buffers
}

/// The pass rule of one output, as data.
fn check(output: &Output, expected: &Expected, record: &Record, blob: &mut Blob) -> Value {
    let numbers = |element: &Element| {
        let infinity = f64::INFINITY.copysign(element.value);
        let may_overflow = expected.rule.error(output.dtype, infinity, element) == 0.0;
        let overflow = if may_overflow { infinity } else { f64::NAN };
        [element.value, overflow, element.bound.into(), element.sigma.into()]
    };
    let elements = expected.elements.iter().flat_map(numbers).flat_map(f64::to_le_bytes);
    let (rule, nan_codes) = match expected.rule {
        Rule::Budget { .. } => ("budget", Vec::new()),
        Rule::Exact => ("exact", Vec::new()),
        Rule::Values => ("values", Vec::new()),
        Rule::Codes(format) => {
            let is_nan = |code: &usize| format.decode(*code as u16).is_nan();
            ("values", (0..format.codes()).filter(is_nan).collect())
        }
        // The script leaves every rule that it does not know to `kernproof verify`.
        _ => ("invariant", Vec::new()),
    };
    let measure = record.outputs.iter().rfind(|measure| measure.name == expected.name);
    let broken = measure.and_then(|measure| measure.broken.as_ref());
    json!({
        "name": output.name,
        "types": accepted_types(output),
        "optional": output.optional,
        "in_place": output.in_place,
        "no_nan": forbids_nan(output, expected),
        "starts": expected.starts,
        "width": expected.elements.ncols(),
        "elements": blob.add(&Vec::from_iter(elements)),
        "rule": rule,
        "nan_codes": nan_codes,
        "rms": rms_threshold(expected, output.dtype),
        "broken": broken.map(|broken| json!([broken.start, broken.row, broken.finding])),
    })
}

fn as_comments(header: &Value, blob: &Blob) -> Result<String> {
    let mut packed = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::best());
    packed.write_all(&[header.to_string().as_bytes(), b"\n", &blob.0].concat())?;
    let text = BASE64_STANDARD.encode(packed.finish()?);
    let lines = text.as_bytes().chunks(LINE_WIDTH).map(String::from_utf8_lossy);
    Ok(lines.map(|line| format!("# {line}\n")).collect())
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
