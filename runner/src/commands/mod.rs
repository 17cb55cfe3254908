//! One module per subcommand, and the arguments that they share.

pub mod bench;
pub mod eval;
pub mod list;
pub mod run;
pub mod verify;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use kernproof_cases::Tier;

use crate::report::say;
use crate::worker::{BackendName, Worker};

#[derive(clap::Args)]
pub struct Selection {
    /// Whole leading segments of case ids (`attention/inkling-local`), or a glob ('*/ladder')
    #[arg(value_name = "FILTER")]
    filters: Vec<String>,
    /// smoke, full or stress; each includes the one before
    #[arg(long, default_value_t)]
    tier: Tier,
    /// Add the suites in a TOML file or a folder of them
    #[arg(long = "cases", value_name = "PATH")]
    suites: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct BackendArgs {
    /// cpu, cuda or exec:COMMAND
    #[arg(long, value_name = "NAME")]
    backend: Option<BackendName>,
    /// How long one call of a kernel may take
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    timeout: Duration,
}

impl BackendArgs {
    /// Starts the back end and says which it is.
    fn start(&self) -> Result<Worker> {
        let worker = Worker::start(self.backend.as_ref(), self.timeout)?;
        say(&format!("back end: {} ({}), {}", worker.name, worker.device, worker.reason));
        Ok(worker)
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let seconds = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!seconds.is_zero(), "it must be positive");
    Ok(seconds)
}

/// A shell command that repeats something: this program, as the user started it, with `arguments`.
fn rerun_command(arguments: impl IntoIterator<Item = String>) -> String {
    let program = std::env::args_os()
        .next()
        .map_or("kernproof".into(), |name| name.to_string_lossy().into_owned());
    shell_words::join(std::iter::once(program).chain(arguments))
}
