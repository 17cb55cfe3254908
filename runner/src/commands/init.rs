use std::path::PathBuf;

use anyhow::{Result, ensure};
use kernproof_reference::Operation;

use super::own_command;
use crate::cli::Exit;
use crate::files::AtomicFile;
use crate::python;
use crate::report::say;

#[derive(clap::Args)]
pub struct Args {
    /// The operation, such as attention
    op: String,
    /// The file to write [default: OP_adapter.py]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let operation = Operation::named(&args.op)?;
    let op = operation.name();
    let path = args.output.clone().unwrap_or_else(|| format!("{op}_adapter.py").into());
    ensure!(!path.is_file(), "{} exists; name another file with -o", path.display());
    let starter = match !operation.has_tensors() {
        true => python::source("_planner_through_eval.py")?.replace("OPERATION", op),
        false => python::source(&format!("starters/{op}.py"))?.to_owned(),
    };
    AtomicFile::write_whole(&path, starter.as_bytes())?;
    let run = own_command([
        "run".into(),
        op.into(),
        "--backend".into(),
        format!("python:{}", path.display()),
    ]);
    say(&format!("wrote {}; try it with\n    {run}", path.display()));
    Ok(Exit::Success)
}
