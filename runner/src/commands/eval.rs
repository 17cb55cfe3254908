use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::call::Call;
use kernproof_reference::{DType, Memory, Operation, Scope};
use serde_json::{Value, json};

use super::BackendArgs;
use crate::cli::{Exit, report_error};
use crate::files::{self, AtomicFile};
use crate::report::{Status, say};
use crate::tensor_file::{self, TensorFile};
use crate::worker::Outcome;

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
        let plain = args.output.is_none() && args.backend.backend.is_none();
        ensure!(plain, "{}: a JSONL file takes neither -o nor --backend", named());
        return eval_lines(&args.input).with_context(named);
    }
    let TensorFile { mut memory, mut call, .. } =
        TensorFile::read(&args.input).with_context(named)?;
    let file = AtomicFile::create(args.output.as_ref().context("a tensor file needs -o FILE")?)?;
    let mut entries = tensor_file::entries("in", &call.inputs, &memory)?;

    if args.backend.backend.is_none() {
        with_reference(&mut call, &mut memory).with_context(named)?;
    } else {
        call.allocate_outputs(&mut memory).with_context(named)?;
        let mut worker = args.backend.start()?;
        let fixed =
            worker.declarations.of(&call.op).into_iter().flat_map(|declared| &declared.fixed);
        for (key, value) in fixed {
            ensure!(
                call.params[key] == *value,
                "{}: the back end has `{key}` fixed at {value}",
                named()
            );
        }
        match worker.call(&call, &memory, false)? {
            Outcome::Done(done) => {
                let omitted = done.after.omitted.clone();
                done.after.settle(&call, &mut memory)?;
                call.outputs.retain(|name, _| !omitted.contains(name));
            }
            Outcome::Stopped(status, reason) => {
                let exit = report_error(&anyhow!("{}: {status}: {reason}", named()));
                return Ok(if status == Status::Unsupported { exit } else { Exit::Failed });
            }
        }
    }
    entries.extend(tensor_file::entries("out", &call.outputs, &memory)?);
    tensor_file::write(file, &call, &entries, &[])?;
    Ok(Exit::Success)
}

fn with_reference(call: &mut Call, memory: &mut Memory) -> Result<()> {
    let expected = call.expect(memory, &Scope::default())?;
    for output in call.describe_outputs(memory)?.iter().filter(|output| !output.in_place) {
        let dtype = if output.exact { output.dtype } else { DType::F64 };
        call.outputs.insert(output.name.to_owned(), memory.add_poisoned(dtype, &output.shape)?);
    }
    Ok(call.store(&expected, memory)?)
}

/// A refused call is a result. A line that is no call at all also makes the exit code 2.
fn eval_lines(path: &Path) -> Result<Exit> {
    let text =
        String::from_utf8(files::read(path, MAX_JSONL_MIB)?).ok().context("not UTF-8 text")?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let mut exit = None;
    for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
        let op = operation_of(line).with_context(|| format!("{}:{number}", path.display()));
        exit = op.as_ref().err().map(report_error).or(exit).or(Some(Exit::Success));
        let result = op.and_then(|op| eval_plain(&op));
        say(&result.unwrap_or_else(|cause| json!({"error": format!("{cause:#}")})).to_string());
    }
    exit.context("the file has no lines")
}

fn operation_of(line: &str) -> Result<String> {
    let call: Value = serde_json::from_str(line).context("not JSON")?;
    Ok(call["op"].as_str().context("`op` is missing or not a string")?.to_owned())
}

/// Every operation so far takes tensors, which a line of JSON cannot carry.
fn eval_plain(op: &str) -> Result<Value> {
    bail!("{} takes tensors; give it a .safetensors file", Operation::named(op)?.name())
}
