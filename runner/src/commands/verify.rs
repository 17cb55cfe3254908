use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use kernproof_cases::Catalog;
use kernproof_judge::{Array, Check, Evidence};
use kernproof_reference::{Params, View, typed};
use serde_json::json;

use super::own_command;
use crate::cli::{Exit, report_error};
use crate::report::{self, Record, Reports, Status, Terminal};
use crate::tensor_file::{self, TensorFile};
use crate::{export_stamp, files};

#[derive(clap::Args)]
pub struct Args {
    /// Tensor files, or folders that are searched for *.safetensors
    #[arg(required = true, value_name = "FILE_OR_FOLDER")]
    paths: Vec<PathBuf>,
    /// Declare how the kernel rounds, as in p=e4m3,scores=bf16, or as JSON. This overrides each file's declaration
    #[arg(long, value_name = "KEYS", value_parser = precision)]
    precision: Option<Params>,
    #[command(flatten)]
    reports: Reports,
    /// Print every file, not only the failures
    #[arg(long, short)]
    verbose: bool,
}

pub fn execute(args: &Args) -> Result<Exit> {
    // Each file comes with whether it was found in a folder, which should hold a whole export.
    let mut files = Vec::new();
    for path in &args.paths {
        let mut found = Vec::new();
        find(path, &mut found).with_context(|| path.display().to_string())?;
        ensure!(!found.is_empty(), "{}: the folder has no .safetensors file", path.display());
        files.extend(found.into_iter().map(|file| (file, path.is_dir())));
    }
    for (file, _) in &files {
        files::check_different(args.reports.paths().chain([("a file to verify", file.as_path())]))?;
    }
    let mut jsonl = args.reports.begin()?;
    let mut terminal = Terminal::new(files.len(), args.verbose);
    let mut catalog = None;
    let mut stamps = Vec::new();
    let mut records = Vec::new();
    let mut bad_input = None;
    for (path, is_in_folder) in &files {
        let name = path.display().to_string();
        terminal.begin(&name);
        let record = TensorFile::read(path).and_then(|mut file| {
            stamps.extend(file.stamp.clone().filter(|_| *is_in_folder && !file.is_changed));
            check_unchanged(&file, path, &mut catalog)?;
            judge(&mut file, &name, args.precision.as_ref())
        });
        match record.context(name) {
            Ok(record) => {
                jsonl.add(&record)?;
                terminal.add(&record);
                records.push(record);
            }
            Err(cause) => bad_input = Some(report_error(&cause)),
        }
    }
    terminal.finish(&records);
    args.reports.finish(jsonl, &records)?;
    let names = files.iter().filter_map(|(path, _)| Some(path.file_name()?.to_str()?.to_owned()));
    export_stamp::check_none_missing(&stamps, &Vec::from_iter(names))?;
    Ok(bad_input.unwrap_or(report::exit(&records, false)))
}

fn precision(text: &str) -> Result<Params> {
    match text {
        "declared" => Ok(Params::new()),
        "measured" => bail!(
            "probes call the kernel again, which a file cannot do; declare the precision, as in p=e4m3"
        ),
        _ => tensor_file::precision_keys(text),
    }
}

/// Fails if an exported file no longer holds its case. The catalog is loaded when it is first needed.
fn check_unchanged(file: &TensorFile, path: &Path, catalog: &mut Option<Catalog>) -> Result<()> {
    const REMEDY: &str =
        "copy the `in.*` tensors and the metadata as they were before the kernel ran";
    ensure!(!file.is_changed, "its inputs or parameters have changed since export; {REMEDY}");
    if let (None, Some((id, seed))) = (&file.stamp, &file.origin) {
        let loaded = catalog.take().map_or_else(|| Catalog::load(&[]), Ok)?;
        let catalog = catalog.insert(loaded);
        if let Some(name) =
            export_stamp::changed_input(catalog, id, *seed, path, &file.call, &file.memory)?
        {
            bail!(
                "`in.{name}` has changed since export: it is not that of {id} with seed {seed}; {REMEDY}"
            );
        }
    }
    Ok(())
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

fn judge(file: &mut TensorFile, id: &str, declared: Option<&Params>) -> Result<Record> {
    let start = Instant::now();
    if let Some(declared) = declared {
        let mut keys: Params = typed::decode(json!(file.scope.precision))?;
        keys.extend(declared.clone());
        file.scope.precision = typed::decode(json!(keys))?;
    }
    let TensorFile { memory, call, outputs, scope, fixed, .. } = &*file;
    let returned = outputs.iter().map(|(name, view)| Ok((name.as_str(), memory.tensor(view)?)));
    let returned = returned.collect::<Result<_>>()?;
    let evidence = Evidence::new(call.operation()?, &call.params, call.inputs(memory)?, returned)?;

    let mut record = Record::new(id, &call.op);
    record.judged_tokens = scope.max_tokens;
    record.fixed = fixed.clone();
    record.note_outputs_not_returned(&evidence);
    let verdict = match file.is_watched {
        true => as_in_model(file)?.judge()?,
        false => evidence.judge_and_diagnose(evidence.expect(scope)?, scope)?,
    };
    record.judged_tokens = record.judged_tokens.or(verdict.judged_tokens);
    record.add_step(verdict, &scope.precision);
    let is_empty = evidence.returned.values().all(|tensor| tensor.view.count() == 0);
    if record.status == Status::Pass && is_empty {
        record.stop(
            Status::Unsupported,
            "the outputs have no elements, so nothing was judged".into(),
        );
    }
    let flag = declared.map(|keys| format!("--precision={}", json!(keys)));
    let arguments = ["verify".into(), id.into()].into_iter().chain(flag);
    record.rerun = record.status.is_failure().then(|| own_command(arguments));
    Ok(Record { seconds: start.elapsed().as_secs_f64(), ..record })
}

/// The call as `watch` judged it.
fn as_in_model(file: &TensorFile) -> Result<Check<'_>> {
    let TensorFile { memory, call, outputs, scope, .. } = file;
    let array = |view: &View| {
        let bytes = &memory.buffers()[view.buffer].bytes()[view.offset..];
        Array::new(view.dtype, &view.shape, bytes)
    };
    let mut check = Check::new(&call.op)?.scope(scope.clone()).in_model().sampled();
    for (name, value) in &call.params {
        check = check.param(name, value.clone());
    }
    for (name, view) in &call.inputs {
        check = check.input(name, array(view)?);
    }
    for (name, view) in outputs {
        check = check.output(name, array(view)?);
    }
    Ok(check)
}
