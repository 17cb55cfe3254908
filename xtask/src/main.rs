//! Chores of the workspace: `cargo xtask --help`.

mod dist;
mod golden;
mod kernels;
mod reference_page;
mod schema;

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use kernproof_cases::Tier;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build kernproof and run cases; takes the arguments of `kernproof run`
    #[command(disable_help_flag = true)]
    Conformance(Forwarded),
    /// Build kernproof and qualify a GPU; takes the arguments of `kernproof qualify`
    #[command(disable_help_flag = true)]
    Qualify(Forwarded),
    /// Build the binary and the wheel into target/dist; further arguments go to maturin, such as
    /// `--target aarch64-unknown-linux-gnu`
    Dist(Forwarded),
    /// Build kernproof and time its kernels; takes the arguments of `kernproof bench`
    #[command(disable_help_flag = true)]
    Bench(Forwarded),
    /// Run wrong and honest kernels against the suite; see `cargo xtask mutants --help`
    #[command(disable_help_flag = true)]
    Mutants(Forwarded),
    /// Regenerate the golden files
    Golden {
        /// Only the cases that match, and those without a golden
        filters: Vec<String>,
        /// Change nothing, and fail if they have drifted
        #[arg(long)]
        check: bool,
        /// Check only the cases up to this tier
        #[arg(long, requires = "check")]
        tier: Option<Tier>,
    },
    /// Regenerate the JSON Schemas, the manifest of operations and their reference page
    Schema {
        /// Change nothing, and fail if they have drifted
        #[arg(long)]
        check: bool,
    },
    /// Compile every CUDA kernel with NVRTC, which needs no GPU
    Kernels {
        /// Only for this compute capability, such as 90
        #[arg(long)]
        sm: Option<u32>,
        /// Of GPUs that take the same paths through a kernel, compile it only for the oldest
        #[arg(long, conflicts_with = "sm")]
        quick: bool,
    },
}

#[derive(clap::Args)]
struct Forwarded {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

fn main() -> Result<ExitCode> {
    match Task::parse() {
        Task::Conformance(forwarded) => cargo_run("kernproof", &["run"], &forwarded),
        Task::Qualify(forwarded) => cargo_run("kernproof", &["qualify"], &forwarded),
        Task::Dist(forwarded) => {
            dist::build(root(), &forwarded.arguments).map(|()| ExitCode::SUCCESS)
        }
        Task::Bench(forwarded) => cargo_run("kernproof", &["bench"], &forwarded),
        Task::Mutants(forwarded) => cargo_run("kernproof-mutants", &[], &forwarded),
        Task::Golden { filters, check, tier } => golden::update(
            &root().join("golden/data"),
            check,
            &filters,
            tier.unwrap_or(Tier::Stress),
        ),
        Task::Schema { check } => schema::update(root(), check),
        Task::Kernels { sm, quick } => kernels::compile(sm, quick).map(|()| ExitCode::SUCCESS),
    }
}

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

fn cargo_run(package: &str, command: &[&str], forwarded: &Forwarded) -> Result<ExitCode> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["run", "--release", "--package", package, "--manifest-path"]);
    cargo.arg(root().join("Cargo.toml")).arg("--").args(command).args(&forwarded.arguments);
    let status = cargo.status().context("cannot start cargo")?;
    Ok(ExitCode::from(status.code().unwrap_or(2) as u8))
}
