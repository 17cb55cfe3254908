use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressIterator;
use kernproof_cases::{Case, Instance};
use kernproof_reference::Scope;
use kernproof_reference::call::Call;
use serde_json::json;

use super::Selection;
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::report::say;
use crate::tensor_file::{self, MAX_FILE_MIB};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// The folder to write to
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Draw other inputs for the same cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let cases = args.selection.cases()?;
    std::fs::create_dir_all(&args.output)
        .with_context(|| format!("cannot create {}", args.output.display()))?;
    let files = cases.iter().progress().map(|case| export(case, args)).sum::<Result<usize>>()?;
    ensure!(files > 0, "no case was exported");
    say(&format!(
        "wrote {files} files to {}; add the `out.*` tensors, then run verify",
        args.output.display()
    ));
    Ok(Exit::Success)
}

/// One file for each step. A later step starts from the reference's results of the earlier ones.
fn export(case: &Case, args: &Args) -> Result<usize> {
    let Instance { mut memory, calls } = case.build(args.seed)?;
    let name = case.id.replace('/', "__");
    if calls[0].operation()?.is_plain() {
        let line = |call: &Call| {
            json!({"id": case.id, "op": call.op, "params": call.params}).to_string() + "\n"
        };
        AtomicFile::write_whole(
            &args.output.join(format!("{name}.jsonl")),
            String::from_iter(calls.iter().map(line)).as_bytes(),
        )?;
        return Ok(1);
    }
    for call in &calls {
        // The outputs have to fit into the file as well.
        let views = call.inputs.values().chain(call.outputs.values());
        if views.map(|view| (view.count() * view.dtype.size()) as u64).sum::<u64>()
            > MAX_FILE_MIB << 20
        {
            say(&format!(
                "left out {}: its tensors are past the limit of {MAX_FILE_MIB} MiB for a file",
                case.id
            ));
            return Ok(0);
        }
    }
    for (step, call) in (1..).zip(&calls) {
        let suffix = if calls.len() > 1 { format!("__step{step}") } else { String::new() };
        let path = args.output.join(format!("{name}{suffix}.safetensors"));
        let mut notes = vec![("id", case.id.clone()), ("seed", args.seed.to_string())];
        notes.extend(case.judged_tokens().map(|tokens| ("judged_tokens", tokens.to_string())));
        let entries = tensor_file::entries("in", &call.inputs, &memory)?;
        tensor_file::write(AtomicFile::create(&path)?, call, &entries, &notes)?;
        if step < calls.len() {
            call.store(&call.expect(&memory, &Scope::default())?, &mut memory)?;
        }
    }
    Ok(calls.len())
}
