use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressIterator;
use kernproof_cases::{Case, Instance};
use kernproof_reference::Scope;
use kernproof_reference::call::Call;
use serde_json::json;

use super::Selection;
use crate::cli::Exit;
use crate::export_stamp::{self, Stamp};
use crate::files::AtomicFile;
use crate::report::say;
use crate::tensor_file::{self, MAX_FILE_MIB};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Also write the sweep of `full`, which has thousands of cases for one operation
    #[arg(long)]
    sweep: bool,
    /// The folder to write to
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// The seed of the random inputs
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let cases = args.selection.cases(args.sweep)?;
    std::fs::create_dir_all(&args.output)
        .with_context(|| format!("cannot create {}", args.output.display()))?;
    // Each tensor file names the others, so all the names are found before any file is written.
    let names = cases.iter().progress().map(|case| file_names(case, args.seed));
    let names = names.collect::<Result<Vec<_>>>()?;
    let is_tensor_file = |name: &&String| name.ends_with(".safetensors");
    let tensor_files = Vec::from_iter(names.iter().flatten().filter(is_tensor_file).cloned());
    for (case, names) in cases.iter().zip(&names).progress().filter(|(_, names)| !names.is_empty())
    {
        export(case, names, &tensor_files, args)?;
    }
    let files = names.iter().flatten().count();
    ensure!(files > 0, "no case was exported");
    say(&format!(
        "wrote {files} files to {}; add the `out.*` tensors, then run verify",
        args.output.display()
    ));
    Ok(Exit::Success)
}

/// A case has one tensor file for each step, or one JSONL file if it has no tensors. One that is too
/// large has none.
fn file_names(case: &Case, seed: u64) -> Result<Vec<String>> {
    let calls = case.build(seed)?.calls;
    let name = case.id.replace('/', "__");
    if !calls[0].operation()?.has_tensors() {
        return Ok(vec![format!("{name}.jsonl")]);
    }
    // The outputs have to fit into the file as well.
    let bytes = |call: &Call| -> u64 {
        let views = call.inputs.values().chain(call.outputs.values());
        views.map(|view| (view.count() * view.dtype.size()) as u64).sum()
    };
    if calls.iter().any(|call| bytes(call) > MAX_FILE_MIB << 20) {
        let id = &case.id;
        say(&format!(
            "left out {id}: its tensors are past the limit of {MAX_FILE_MIB} MiB for a file"
        ));
        return Ok(Vec::new());
    }
    Ok(match calls.len() {
        1 => vec![format!("{name}.safetensors")],
        steps => (1..=steps).map(|step| format!("{name}__step{step}.safetensors")).collect(),
    })
}

/// A later step starts from the reference's results of the earlier ones.
fn export(case: &Case, names: &[String], tensor_files: &[String], args: &Args) -> Result<()> {
    let Instance { mut memory, calls } = case.build(args.seed)?;
    let Some(first) = tensor_files.iter().position(|name| *name == names[0]) else {
        let line = |call: &Call| {
            json!({"id": case.id, "op": call.op, "params": call.params}).to_string() + "\n"
        };
        let text = String::from_iter(calls.iter().map(line));
        return AtomicFile::write_whole(&args.output.join(&names[0]), text.as_bytes());
    };
    for (step, (call, name)) in calls.iter().zip(names).enumerate() {
        let stamp = Stamp::new(tensor_files, first + step).sealed(&call.params, call, &memory)?;
        let mut notes = vec![("id", case.id.clone()), ("seed", args.seed.to_string())];
        notes.push((export_stamp::KEY, serde_json::to_string(&stamp)?));
        notes.extend(case.judged_tokens().map(|tokens| ("judged_tokens", tokens.to_string())));
        notes.extend(case.scope().is_tight.then(|| ("tight", true.to_string())));
        let entries = tensor_file::entries("in", &call.inputs, &memory)?;
        tensor_file::write(AtomicFile::create(&args.output.join(name))?, call, &entries, &notes)?;
        if step + 1 < calls.len() {
            call.store(&call.expect(&memory, &Scope::default())?, &mut memory)?;
        }
    }
    Ok(())
}
