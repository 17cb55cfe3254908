use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::own_command;
use crate::cli::{Exit, report_error};
use crate::report::{self, JsonLines, Record, Terminal};
use crate::tensor_file::TensorFile;
use kernproof_judge::Evidence;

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
    let TensorFile { memory, call, outputs, scope } = TensorFile::read(path)?;
    let returned = outputs.iter().map(|(name, view)| Ok((name.as_str(), memory.tensor(view)?)));
    let returned = returned.collect::<Result<_>>()?;
    let evidence = Evidence::new(call.operation()?, &call.params, call.inputs(&memory)?, returned)?;

    let mut record = Record::new(id, &call.op);
    record.judged_tokens = scope.max_tokens;
    let verdict = evidence.judge_and_diagnose(evidence.expect(&scope)?, &scope)?;
    record.add_step(verdict, &scope.precision);
    record.rerun = record.status.is_failure().then(|| own_command(["verify".into(), id.into()]));
    Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
}
