//! Arguments and exit codes.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use kernproof_gpu::cuda::Capability;

use crate::commands::{
    adapters, bench, devices, eval, explain, export, fuzz, init, library, list, model, pages,
    probe, pytest, qualify, report, run, shrink, tune, verify, watch,
};
use crate::report::{check_printed, note};
use crate::worker::{self, Builtin, Watchdog};

/// Tells whether an LLM inference kernel is right, and if not, what is wrong with it.
#[derive(Parser)]
#[command(name = "kernproof", version, after_help = EXIT_CODES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXIT_CODES: &str = "To test a kernel of your own, start with `kernproof init attention`.

Exit codes: 0 nothing failed; 1 a case failed; 2 bad input or usage, or no case was judged.";

#[derive(Subcommand)]
enum Command {
    /// Run cases on a back end and judge the results
    Run(run::Args),
    /// Run each back end of a GPU, and write a folder that says what can be trusted there
    Qualify(qualify::Args),
    /// Measure how a kernel rounds, and print the precision to declare
    Probe(probe::Args),
    /// Compare two reports, or join the shards of one
    #[command(subcommand)]
    Report(report::Action),
    /// Print one case id a line
    List(list::Args),
    /// Compute the outputs of a tensor file, or of each line of a JSONL file
    Eval(eval::Args),
    /// Judge the outputs that tensor files hold
    Verify(verify::Args),
    /// Run a Python script unchanged, and judge the calls that its model makes
    Watch(watch::Args),
    /// Write the inputs of cases as tensor files, for `verify`
    Export(export::Args),
    /// Describe a case, or a cause that a report names
    Explain(explain::Args),
    /// List each kernel of a model, and the operation that judges it
    Model(model::Args),
    /// Plan a model's KV cache under each policy of page-size unification
    Pages(pages::Args),
    /// Write a Python adapter for an operation, to put your kernel in
    Init(init::Args),
    /// Find the smallest case that fails like this one, and write a script that shows it
    Shrink(shrink::Args),
    /// Run random cases, and shrink and save one failure of each kind
    Fuzz(fuzz::Args),
    /// Check and time kernproof's own kernels, beside those of other libraries
    Bench(bench::Args),
    /// List the GPUs, the kernels chosen for each operation, and why others were refused
    Devices(devices::Args),
    /// List the ready adapters, and the versions of their libraries that are installed
    Adapters,
    /// Search a kernel's tile sizes on this GPU
    #[command(subcommand)]
    Tune(tune::Subject),
    /// Run the cases that the pytest plug-in names
    #[command(hide = true, name = "feed")]
    Pytest(pytest::Args),
    /// Judge the calls that the Python library sends
    #[command(hide = true)]
    Library(library::Args),
    /// Serve a built-in back end over the worker protocol
    #[command(hide = true)]
    Worker {
        backend: Builtin,
        capability: Option<Capability>,
        #[arg(long)]
        device: Option<usize>,
    },
    /// End the worker of this process id when stdin closes
    #[command(hide = true)]
    Watchdog { worker: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failed = 1,
    BadInput = 2,
    Interrupted = 130,
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    #[cfg(target_os = "linux")]
    if matches!(command, Command::Devices(_) | Command::Qualify(_)) {
        crate::headless::restart_without_display();
    }
    let outcome = match command {
        Command::Run(args) => run::execute(&args),
        Command::Qualify(args) => qualify::execute(&args),
        Command::Probe(args) => probe::execute(&args),
        Command::Report(action) => report::execute(&action),
        Command::List(args) => list::execute(&args),
        Command::Eval(args) => eval::execute(&args),
        Command::Verify(args) => verify::execute(&args),
        Command::Watch(args) => watch::execute(&args),
        Command::Library(args) => library::execute(&args),
        Command::Export(args) => export::execute(&args),
        Command::Explain(args) => explain::execute(&args),
        Command::Model(args) => model::execute(&args),
        Command::Pages(args) => pages::execute(&args),
        Command::Init(args) => init::execute(&args),
        Command::Shrink(args) => shrink::execute(&args),
        Command::Fuzz(args) => fuzz::execute(&args),
        Command::Pytest(args) => pytest::execute(&args),
        Command::Bench(args) => bench::execute(&args),
        Command::Devices(args) => devices::execute(&args),
        Command::Adapters => adapters::execute(),
        Command::Tune(subject) => tune::execute(&subject),
        Command::Worker { backend, capability, device } => {
            worker::end_with_parent();
            worker::serve(backend.open(device, capability)).map(|()| Exit::Success)
        }
        Command::Watchdog { worker } => {
            Watchdog::watch(worker);
            Ok(Exit::Success)
        }
    };
    let outcome = outcome.and_then(|exit| check_printed().map(|()| exit));
    ExitCode::from(outcome.unwrap_or_else(|error| report_error(&error)) as u8)
}

pub fn report_error(error: &anyhow::Error) -> Exit {
    note(&format!("error: {error:#}"));
    Exit::BadInput
}
