use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{DType, Memory, Operation, Params, Scope, typed};
use serde_json::{Value, json};

use super::BackendArgs;
use crate::cli::{Exit, report_error};
use crate::export_stamp;
use crate::files::{self, AtomicFile};
use crate::report::{Status, say_json};
use crate::tensor_file::{self, TensorFile};
use crate::worker::{Outcome, Worker};

const MAX_JSONL_MIB: u64 = 64;

#[derive(clap::Args)]
pub struct Args {
    /// A .safetensors or .jsonl file
    input: PathBuf,
    /// Where to write the inputs and outputs of a tensor file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    // Without a back end, the reference computes.
    #[command(flatten)]
    backend: BackendArgs,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let named = || args.input.display().to_string();
    if args.input.extension().is_some_and(|end| end.eq_ignore_ascii_case("jsonl")) {
        ensure!(
            args.output.is_none(),
            "{}: the results of a JSONL file are printed; it takes no -o",
            named()
        );
        return eval_lines(args).with_context(named);
    }
    let TensorFile { mut memory, mut call, origin, stamp, is_changed, .. } =
        TensorFile::read(&args.input).with_context(named)?;
    let file = AtomicFile::create(args.output.as_ref().context("a tensor file needs -o FILE")?)?;
    let mut entries = tensor_file::entries("in", &call.inputs, &memory)?;
    // The result stays part of its export. Its parameters are written in full, so its hash is renewed.
    let mut notes = Vec::new();
    if let Some((id, seed)) = origin {
        notes.extend([("id", id), ("seed", seed.to_string())]);
    }
    if let Some(mut stamp) = stamp {
        if !is_changed {
            stamp = stamp.sealed(&call.params, &call, &memory)?;
        }
        notes.push((export_stamp::KEY, serde_json::to_string(&stamp)?));
    }

    if !args.backend.is_asked_for() {
        with_reference(&mut call, &mut memory).with_context(named)?;
    } else {
        call.allocate_outputs(&mut memory).with_context(named)?;
        let mut worker = args.backend.start()?;
        if let Some(conflict) = worker.declarations.conflict(&call) {
            bail!("{}: {conflict}", named());
        }
        match worker.call(&call, &memory, false)? {
            Outcome::Done(done) => {
                let omitted = done.after.omitted.clone();
                done.after.apply_to(&call, &mut memory)?;
                call.outputs.retain(|name, _| !omitted.contains(name));
            }
            Outcome::Stopped(status, reason) => {
                let exit = report_error(&anyhow!("{}: {status}: {reason}", named()));
                return Ok(if status == Status::Unsupported { exit } else { Exit::Failed });
            }
        }
    }
    entries.extend(tensor_file::entries("out", &call.outputs, &memory)?);
    tensor_file::write(file, &call, &entries, &notes)?;
    Ok(Exit::Success)
}

fn with_reference(call: &mut Call, memory: &mut Memory) -> Result<()> {
    let expected = call.expect(memory, &Scope::default())?;
    for output in call.describe_outputs(memory)?.iter().filter(|output| !output.in_place) {
        let dtype = if output.exact { output.dtype } else { DType::F64 };
        let view = memory.add_poisoned(dtype, &output.shape)?;
        // The reference leaves out the rows of padding.
        memory.write_rows(&view, view.rows(), |row, values: &mut [f64]| {
            values.fill(0.0);
            row
        });
        call.outputs.insert(output.name.to_owned(), view);
    }
    Ok(call.store(&expected, memory)?)
}

/// A refused call is a result. A line that is no call at all also makes the exit code 2.
fn eval_lines(args: &Args) -> Result<Exit> {
    let path = &args.input;
    let backend = &args.backend;
    let mut worker = backend.is_asked_for().then(|| backend.start_quietly()).transpose()?;
    let text = files::lines_as_text(files::read(path, MAX_JSONL_MIB)?)?;
    let lines = (1..).zip(text.lines());
    let mut exit = None;
    for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
        let call = question(line, path).with_context(|| format!("{}:{number}", path.display()));
        exit = call.as_ref().err().map(report_error).or(exit).or(Some(Exit::Success));
        let result = call.and_then(|(op, params)| answer(&op, &params, worker.as_mut()));
        say_json(&result.unwrap_or_else(|cause| json!({"error": format!("{cause:#}")})))?;
    }
    exit.context("the file has no lines")
}

/// Reads a line's operation and parameters. Other keys are ignored.
fn question(line: &str, file: &Path) -> Result<(String, Params)> {
    let call: Value = serde_json::from_str(line).context("not JSON")?;
    let op = call["op"].as_str().context("`op` is missing or not a string")?;
    let params: Option<Params> = typed::decode(&call["params"]).context("`params`")?;
    let mut params = params.unwrap_or_default();
    if let Some(Value::String(folder)) = params.get_mut("config_dir") {
        *folder =
            std::path::absolute(file.parent().unwrap_or(file).join(&folder))?.display().to_string();
    }
    Ok((op.to_owned(), params))
}

fn answer(op: &str, params: &Params, worker: Option<&mut Worker>) -> Result<Value> {
    let operation = Operation::named(op)?;
    let memory = Memory::default();
    let Some(worker) = worker.filter(|_| !operation.has_tensors()) else {
        return Ok(operation.answer(params)?.into());
    };
    match worker.call(&Call::new(op, params, Views::new(), &memory)?, &memory, false)? {
        Outcome::Done(done) => Ok(done.result.context("the reply has no `result`")?.into()),
        Outcome::Stopped(status, reason) => bail!("{status}: {reason}"),
    }
}
