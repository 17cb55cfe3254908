//! One module per subcommand, and the arguments that they share.

pub mod adapters;
pub mod bench;
pub mod devices;
pub mod eval;
mod execution;
pub mod explain;
mod explain_cause;
pub mod export;
pub mod fuzz;
pub mod init;
pub mod list;
mod moe_config;
pub mod pages;
pub mod probe;
pub mod pytest;
pub mod qualify;
mod queue;
pub mod report;
mod rerun;
pub mod run;
pub mod shrink;
pub mod tune;
pub mod verify;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kernproof_cases::{Case, Catalog, Model, Override, Tag, Tier};
use kernproof_gpu::cuda::Capability;

use self::rerun::Rerun;
use crate::case_runner::CaseRunner;
use crate::report::{note, say};
use crate::worker::{BackendName, Builtin, Worker};

/// How many seconds one call of a kernel may take, unless `--timeout` says otherwise.
const DEFAULT_TIMEOUT: &str = "60";

#[derive(clap::Args)]
pub struct Selection {
    /// Whole leading segments of case ids (`attention/inkling-local`), or a glob ('*/ladder')
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// smoke, full or stress; each includes the one before
    #[arg(long, default_value_t)]
    tier: Tier,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    sources: Sources,
}

/// Fits cases to what a kernel serves.
#[derive(clap::Args)]
pub struct Changes {
    /// Derive the cases again with one setting or parameter replaced, such as page_size=64
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
    /// Leave out cases that ask for more than the maths: stale-memory, odd-strides, huge-offsets, lossy,
    /// streamed, graph, fenced
    #[arg(long = "skip-tag", value_name = "TAG", value_delimiter = ',')]
    skipped_tags: Vec<Tag>,
}

/// Where cases come from, beside the built-in suites.
#[derive(clap::Args, Default)]
pub struct Sources {
    /// Add the suites in a TOML file or a folder of them
    #[arg(long = "cases", value_name = "PATH")]
    suites: Vec<PathBuf>,
    /// Derive the cases from a Hugging Face config.json, in place of the built-in ones
    #[arg(long, value_name = "CONFIG")]
    model: Option<PathBuf>,
    /// The model's tensor parallelism: cases have the heads of one rank
    #[arg(long, value_name = "RANKS", requires = "model")]
    tp: Option<usize>,
}

#[derive(clap::Args)]
pub struct BackendArgs {
    /// cpu, cuda, wgpu, python:FILE_OR_MODULE, exec:COMMAND, or a ready adapter such as sdpa-flash
    #[arg(long, value_name = "NAME")]
    backend: Option<BackendName>,
    /// The GPU for cuda or wgpu, by its number in `kernproof devices`
    #[arg(long, value_name = "NUMBER")]
    device: Option<usize>,
    /// Make cuda choose and compile its kernels as an older GPU would, such as 8.6
    #[arg(long, value_name = "MAJOR.MINOR")]
    capability: Option<Capability>,
    /// How long one call of a kernel may take; a call that compiles gets longer
    #[arg(long, value_name = "SECONDS", default_value = DEFAULT_TIMEOUT, value_parser = seconds)]
    timeout: Duration,
}

impl Selection {
    fn cases(&self) -> Result<Vec<Case>> {
        self.cases_of(&self.sources.catalog()?)
    }

    fn cases_of(&self, catalog: &Catalog) -> Result<Vec<Case>> {
        self.changes.apply(catalog, catalog.select(&self.filters, self.tier)?)
    }
}

impl Changes {
    fn apply(&self, catalog: &Catalog, cases: Vec<Case>) -> Result<Vec<Case>> {
        let mut cases = catalog.derive(cases, &self.overrides)?;
        cases.retain(|case| !case.tags().iter().any(|tag| self.skipped_tags.contains(tag)));
        Ok(cases)
    }
}

impl Sources {
    fn catalog(&self) -> Result<Catalog> {
        let model =
            self.model.as_ref().map(|path| Model::read(path, self.tp.unwrap_or(1))).transpose()?;
        model.iter().flat_map(Model::summary).for_each(|line| note(&line));
        Catalog::load_with(&self.suites, model.as_ref())
    }

    fn one_case(&self, id: &str) -> Result<Case> {
        let mut cases = self.catalog()?.select(&[id.to_owned()], Tier::Stress)?;
        ensure!(cases.len() == 1, "`{id}` matches {} cases; give one id", cases.len());
        Ok(cases.remove(0))
    }

    /// A command that runs just this case again.
    fn rerun(&self, case: &Case, runner: &CaseRunner) -> String {
        Rerun::of(case, runner).command(self, runner)
    }
}

impl BackendArgs {
    /// The back end that was asked for, if any.
    fn name(&self) -> Result<Option<BackendName>> {
        match (&self.backend, self.capability) {
            (name, None) => Ok(name.clone()),
            (None | Some(BackendName::Builtin(Builtin::Cuda)), Some(capability)) => {
                Ok(Some(BackendName::Emulated(capability)))
            }
            (Some(name), Some(_)) => bail!("--capability is for the back end cuda, not {name}"),
        }
    }

    fn start_quietly(&self) -> Result<Worker> {
        Worker::start_on(self.name()?.as_ref(), self.device, self.timeout)
    }

    /// Starts the back end and says which it is.
    fn start(&self) -> Result<Worker> {
        let worker = self.start_quietly()?;
        announce(&worker).map(|()| worker)
    }

    /// Whether any flag names a back end. Some commands use none by default.
    fn is_asked_for(&self) -> bool {
        self.backend.is_some() || self.device.is_some() || self.capability.is_some()
    }
}

fn announce(worker: &Worker) -> Result<()> {
    say(&format!("back end: {} ({}), {}", worker.name, worker.device, worker.reason));
    for op in kernproof_reference::Operation::all().iter().map(|op| op.name()) {
        if let Some(declared) =
            worker.declarations.of(op).filter(|declared| !declared.fixed.is_empty())
        {
            say(&format!("fixed for {op}: {}", serde_json::to_string(&declared.fixed)?));
        }
    }
    Ok(())
}

fn count() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..)
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!seconds.is_zero(), "it must be positive");
    Ok(seconds)
}

/// A shell command: this program, as the user started it, with `arguments`.
fn own_command(arguments: impl IntoIterator<Item = String>) -> String {
    let program = std::env::args_os()
        .next()
        .map_or("kernproof".into(), |name| name.to_string_lossy().into_owned());
    shell_words::join(std::iter::once(program).chain(arguments))
}
