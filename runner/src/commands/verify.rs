use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::{Buffer, Memory, View, typed};

use super::own_command;
use crate::cli::{Exit, report_error};
use crate::report::{self, JsonLines, Record, Terminal};
use crate::tensor_file::TensorFile;
use crate::verdict::{Aftermath, Evidence, misfit};

#[derive(clap::Args)]
pub struct Args {
    /// Tensor files, or folders that are searched for *.safetensors
    #[arg(required = true, value_name = "FILE_OR_FOLDER")]
    paths: Vec<PathBuf>,
    /// Write one line of JSON per file
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    /// Print every file, not only the failures
    #[arg(long, short)]
    verbose: bool,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let mut files = Vec::new();
    for path in &args.paths {
        let known = files.len();
        find(path, &mut files).with_context(|| path.display().to_string())?;
        ensure!(files.len() > known, "{}: the folder has no .safetensors file", path.display());
    }
    let mut jsonl = JsonLines::create(args.jsonl.as_deref())?;
    let mut terminal = Terminal::new(files.len(), args.verbose);
    let (mut records, mut bad_input) = (Vec::new(), None);
    for file in files {
        let name = file.display().to_string();
        terminal.begin(&name);
        match judge(&file, &name).context(name) {
            Ok(record) => {
                jsonl.add(&record)?;
                terminal.add(&record);
                records.push(record);
            }
            Err(cause) => bad_input = Some(report_error(&cause)),
        }
    }
    terminal.finish();
    jsonl.finish()?;
    Ok(bad_input.unwrap_or(report::exit(&records, false)))
}

/// Links to folders are not followed below the top, so a loop cannot form.
fn find(path: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    if !path.metadata()?.is_dir() {
        files.push(path.into());
        return Ok(());
    }
    let mut entries = path.read_dir()?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(std::fs::DirEntry::path);
    for entry in entries {
        if entry.file_type()?.is_dir() {
            find(&entry.path(), files)?;
        } else if entry.path().extension().is_some_and(|end| end == "safetensors") {
            files.push(entry.path());
        }
    }
    Ok(())
}

fn judge(path: &Path, id: &str) -> Result<Record> {
    let start = Instant::now();
    let TensorFile { memory, mut call, outputs, scope } = TensorFile::read(path)?;
    let described = call.describe_outputs(&memory)?;
    let mut after = Aftermath::default();
    let in_place = std::mem::take(&mut call.outputs);
    for (name, view) in outputs {
        let Some(output) = described.iter().find(|output| output.name == name) else {
            bail!(typed::unknown(
                "output tensor",
                &name,
                described.iter().map(|output| output.name)
            ));
        };
        let view = match in_place.get(&name).filter(|_| misfit(output, &view).is_none()) {
            Some(input) => {
                after.buffers.insert(input.buffer, overwritten(&memory, input, &view)?);
                input.clone()
            }
            None => view,
        };
        call.outputs.insert(name, view);
    }

    let expected = call.expect(&memory, &scope)?;
    let mut record = Record::new(id, &call.op);
    record.judged_tokens = scope.max_tokens;
    record.judge(&Evidence { call: &call, before: &memory, after: &after }, expected, &scope)?;
    record.rerun = record.status.is_failure().then(|| own_command(["verify".into(), id.into()]));
    Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
}

/// The buffer of `input` as the kernel left it. A NaN may change its bits on the way to a file.
fn overwritten(memory: &Memory, input: &View, output: &View) -> Result<Buffer> {
    let before = &memory.buffers()[input.buffer];
    let mut after = Buffer::new(before.bytes().len(), before.extents().to_vec())?;
    after.bytes_mut().copy_from_slice(before.bytes());
    let (old, new) = (memory.tensor(input)?, memory.tensor(output)?);
    let size = input.dtype.size();
    let elements = after.bytes_mut()[input.offset..].chunks_exact_mut(size);
    for (at, (element, fresh)) in elements.zip(new.to_bytes().chunks_exact(size)).enumerate() {
        if element != fresh && !(old.get(at).is_nan() && new.get(at).is_nan()) {
            element.copy_from_slice(fresh);
        }
    }
    Ok(after)
}
