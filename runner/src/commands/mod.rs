//! One module per subcommand, and the arguments that they share.

pub mod adapters;
pub mod bench;
mod compressed_pages;
pub mod devices;
pub mod eval;
mod execution;
pub mod explain;
mod explain_cause;
pub mod export;
pub mod fuzz;
pub mod init;
mod known;
pub mod library;
pub mod list;
mod losses;
pub mod model;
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
mod sweep;
pub mod tune;
pub mod verify;
pub mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kernproof_cases::{Case, Catalog, Model, Override, Tag, Tier};
use kernproof_gpu::cuda::Capability;

use self::known::KnownArgs;
use self::rerun::Rerun;
use self::sweep::Sweep;
use crate::case_runner::CaseRunner;
use crate::fitting::{Fitter, OwnKernels};
use crate::hub;
use crate::report::{note, say};
use crate::worker::{BackendName, Builtin, Worker};

/// How many seconds one call of a kernel may take, unless `--timeout` says otherwise.
const DEFAULT_TIMEOUT: &str = "60";
const MAX_JOBS: i64 = 256;

#[derive(clap::Args)]
pub struct Selection {
    /// The start of a case id, such as attention or attention/llama3-8b, or a glob such as '*/ladder'
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// How many cases to take: smoke, full or stress. Each tier includes the one before
    #[arg(long, default_value_t)]
    tier: Tier,
    #[command(flatten)]
    changes: Changes,
    #[command(flatten)]
    sources: Sources,
}

/// Fits cases to what a kernel serves.
#[derive(clap::Args, Default)]
pub struct Changes {
    /// Change one setting or parameter in every case, such as page_size=64
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<Override>,
    /// Leave out the cases that make one extra demand, such as no-tokens or huge-scores; `explain TAG` describes it
    #[arg(long = "skip-tag", value_name = "TAG", value_delimiter = ',')]
    skipped_tags: Vec<Tag>,
}

/// Where cases come from, beside the built-in suites.
#[derive(clap::Args, Default)]
pub struct Sources {
    /// Add the suites in a TOML file or a folder of them
    #[arg(long = "cases", value_name = "PATH")]
    suites: Vec<PathBuf>,
    /// Derive the cases from a Hugging Face config.json or a model's name on the hub, in place of the built-in ones
    #[arg(long, value_name = "CONFIG")]
    model: Option<PathBuf>,
    /// The model's tensor parallelism: cases have the sizes of one rank
    #[arg(long, value_name = "RANKS", requires = "model")]
    tp: Option<usize>,
}

#[derive(clap::Args)]
pub struct BackendArgs {
    /// The kernels to test: python:FILE_OR_MODULE, exec:COMMAND, a name from `kernproof adapters`, or the built-in cpu, cuda or wgpu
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
    /// The cases for a back end that serves everything.
    fn cases(&self, with_sweep: bool) -> Result<Vec<Case>> {
        let catalog = self.sources.catalog()?;
        let mut cases = self.listed_cases(&catalog, with_sweep)?;
        cases.extend(Sweep::new(self, &catalog, with_sweep)?.cases(None)?);
        Ok(cases)
    }

    /// The chosen cases but for those of the sweep, which depend on the back end.
    fn listed_cases(&self, catalog: &Catalog, with_sweep: bool) -> Result<Vec<Case>> {
        let select = if with_sweep { Catalog::select_beside_sweep } else { Catalog::select };
        self.changes.apply(catalog, select(catalog, &self.filters, self.tier)?)
    }
}

impl Changes {
    fn apply(&self, catalog: &Catalog, cases: Vec<Case>) -> Result<Vec<Case>> {
        let mut cases = catalog.derive(cases, &self.overrides)?;
        cases.retain(|case| !self.skipped_tags.iter().any(|tag| case.has_tag(*tag)));
        Ok(cases)
    }

    fn fitter<'a>(&'a self, catalog: &'a Catalog, worker: Option<&Worker>) -> Fitter<'a> {
        let declarations = worker.map(|worker| worker.declarations.clone());
        Fitter {
            catalog,
            overrides: &self.overrides,
            skipped_tags: &self.skipped_tags,
            declarations,
            own_kernels: worker.and_then(OwnKernels::of),
        }
    }
}

impl Sources {
    fn catalog(&self) -> Result<Catalog> {
        let read = |config| Model::read(&hub::locate(config)?, self.tp.unwrap_or(1));
        let model = self.model.as_deref().map(read).transpose()?;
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

fn jobs() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(1..=MAX_JOBS)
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
