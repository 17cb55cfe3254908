//! Runs a script under `kernproof.watch`. The Python package does the watching.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kernproof_reference::Params;
use serde_json::json;

use crate::cli::Exit;
use crate::python::{Package, interpreter};
use crate::report::Reports;
use crate::{files, tensor_file};

#[derive(clap::Args)]
pub struct Args {
    /// Judge every call, however long that takes
    #[arg(long)]
    everything: bool,
    /// The folder for a tensor file of each wrong call
    #[arg(long, value_name = "DIR", default_value = "kernproof-watch")]
    save: PathBuf,
    /// Declare arithmetic that cannot be measured: p=e4m3,scores=bf16, or JSON
    #[arg(long, value_name = "KEYS", value_parser = tensor_file::precision_keys)]
    precision: Option<Params>,
    #[command(flatten)]
    reports: Reports,
    /// The script, and then its own arguments
    #[arg(required = true, trailing_var_arg = true, num_args = 1.., value_name = "SCRIPT")]
    script: Vec<OsString>,
}

pub fn execute(args: &Args) -> Result<Exit> {
    let script = PathBuf::from(&args.script[0]);
    ensure!(script.exists(), "{}: there is no such script", script.display());
    files::check_different(args.reports.paths().chain([("the script", script.as_path())]))?;
    let mut options = json!({
        "everything": args.everything,
        "save": args.save.to_string_lossy(),
        "precision": args.precision,
    });
    for (flag, path) in args.reports.paths() {
        options[flag.trim_start_matches('-')] = path.to_string_lossy().into();
    }
    let package = Package::unpack()?;
    let mut command = package.command("_watch_script")?;
    command.arg(package.folder()).arg(options.to_string()).args(&args.script);
    hand_over(command).with_context(|| {
        format!("cannot start {}; set KERNPROOF_PYTHON", interpreter().to_string_lossy())
    })
}

/// The script takes the place of this process, so that signals and the exit code are its own.
/// It removes the copy of the package when it ends.
#[cfg(unix)]
fn hand_over(mut command: Command) -> Result<Exit> {
    Err(std::os::unix::process::CommandExt::exec(&mut command).into())
}

#[cfg(not(unix))]
fn hand_over(mut command: Command) -> Result<Exit> {
    std::process::exit(command.status()?.code().unwrap_or(Exit::BadInput as i32))
}
