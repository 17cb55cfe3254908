//! `cargo xtask mutants`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use kernproof_cases::{Catalog, Tier};
use kernproof_mutants::record::{self, Row};
use kernproof_mutants::{cover, cuda, earned, honest, matrix, mutants, page, proofs, root};

/// Runs the suite against wrong kernels, and prints which case catches which.
#[derive(Parser)]
#[command(bin_name = "cargo xtask mutants", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    task: Option<Task>,
    #[command(flatten)]
    choice: Choice,
    /// Only the cases that match; a whole id need not be in a suite
    #[arg(long = "case", value_name = "FILTER", conflicts_with = "record")]
    cases: Vec<String>,
    /// Stop after this tier
    #[arg(long, default_value_t = Tier::Stress, conflicts_with = "record")]
    tier: Tier,
    /// Score no peers
    #[arg(long, conflicts_with = "record")]
    quick: bool,
    /// List every smoke case that catches a mutant, not only the smallest
    #[arg(long, short)]
    verbose: bool,
}

#[derive(clap::Args)]
struct Choice {
    /// Only the mutants whose names contain one of these
    #[arg(value_name = "TEXT", conflicts_with = "record")]
    texts: Vec<String>,
    /// Write the results to mutants/record/
    #[arg(long)]
    record: bool,
}

#[derive(Subcommand)]
enum Task {
    /// Run the patched CUDA kernels; needs a GPU
    Cuda {
        #[command(flatten)]
        choice: Choice,
        /// The kernproof program
        #[arg(long, value_name = "PATH", default_value = "target/release/kernproof")]
        kernproof: PathBuf,
    },
    /// Run the legal implementations on the small cases of the full tier
    Honest {
        /// The first seed
        #[arg(long, default_value_t = 0)]
        seed: u32,
        /// How many seeds
        #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
        seeds: u32,
        /// Write the results to mutants/record/
        #[arg(long)]
        record: bool,
    },
    /// Check that each case rejects zeros, and the result without each feature that it names
    Earned {
        filters: Vec<String>,
        #[arg(long, default_value_t = Tier::Stress)]
        tier: Tier,
    },
    /// Add cases until every two features or sizes of an operation meet in one
    Cover,
    /// Make the tables and the chart of docs/detection.md from the record
    Page,
    #[command(hide = true)]
    CudaWorker { name: String },
}

fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    // A mutant that crashes has been caught, which is no news.
    std::panic::set_hook(Box::new(|_| {}));
    let is_clean = match cli.task {
        None => on_cpu(&cli)?,
        Some(Task::Cuda { choice, kernproof }) => {
            choice.finish("cuda", &cuda::run(&kernproof, |name| choice.wants(name))?)?
        }
        Some(Task::Honest { seed, seeds, record }) => {
            let rows =
                honest::run(&[], Tier::Full, seed.into()..u64::from(seed) + u64::from(seeds))?;
            for row in &rows {
                println!(
                    "{}: {} calls, {} changed, {} accused",
                    row.variant,
                    row.calls,
                    row.changed,
                    row.accusations.len()
                );
                row.accusations.iter().for_each(|accusation| println!("    {accusation}"));
            }
            record.then(|| record::write(&record_path("honest"), &rows)).transpose()?;
            rows.iter().all(|row| row.accusations.is_empty())
        }
        Some(Task::Earned { filters, tier }) => {
            let catalog = Catalog::load(&[])?;
            let cases = catalog.select(&filters, tier)?;
            let idle = earned::idle_cases(&catalog, &cases);
            idle.iter().for_each(|line| println!("{line}"));
            println!("{} of {} cases earn their place", cases.len() - idle.len(), cases.len());
            idle.is_empty()
        }
        Some(Task::Cover) => {
            let [cases, left_out] = cover::update()?;
            println!("{cases} cases; {left_out} pairs have none. Now run `cargo xtask golden`.");
            true
        }
        Some(Task::Page) => page::files()?
            .iter()
            .try_for_each(|(path, text)| kernproof::AtomicFile::write_whole(path, text.as_bytes()))
            .map(|()| true)?,
        Some(Task::CudaWorker { name }) => cuda::serve(&name).map(|()| true)?,
    };
    Ok(if is_clean { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn on_cpu(cli: &Cli) -> Result<bool> {
    let mut mutants = mutants()?;
    mutants.retain(|mutant| cli.choice.wants(&mutant.name));
    let matrix = matrix::run(
        &mutants,
        &matrix::Extent {
            cases: cli.cases.clone(),
            tier: cli.tier,
            every_case: cli.verbose,
            peers: !cli.quick,
        },
    )?;
    for (row, catches) in matrix.iter().filter(|_| cli.verbose) {
        catches.iter().for_each(|catch| println!("{}\t{}", row.mutant, catch.case));
    }
    cli.choice.finish("cpu", &Vec::from_iter(matrix.into_iter().map(|(row, _)| row)))
}

impl Choice {
    fn wants(&self, name: &str) -> bool {
        self.texts.is_empty() || self.texts.iter().any(|text| name.contains(text))
    }

    /// Prints the rows. Returns whether each mutant is either caught or proven right.
    fn finish(&self, name: &str, rows: &[Row]) -> Result<bool> {
        ensure!(!rows.is_empty(), "no mutant's name contains {:?}", self.texts);
        let (proofs, mut counts) = (proofs()?, BTreeMap::<String, usize>::new());
        for row in rows {
            let (outcome, detail) = match (&row.caught, proofs.get(&row.mutant)) {
                (Some(catch), None) => (
                    catch.tier.to_string(),
                    catch.case.clone() + if catch.crashes { " (crash)" } else { "" },
                ),
                (Some(catch), Some(_)) => ("DISPROVED".into(), catch.case.clone()),
                (None, Some(proof)) => ("equivalent".into(), proof.clone()),
                (None, None) => ("MISSED".into(), String::new()),
            };
            println!("{outcome:<11}{}\n           {detail}", row.mutant);
            *counts.entry(outcome).or_default() += 1;
        }
        let summary =
            Vec::from_iter(counts.iter().map(|(outcome, count)| format!("{count} {outcome}")));
        println!("{} mutants: {}", rows.len(), summary.join(", "));
        self.record.then(|| record::write(&record_path(name), rows)).transpose()?;
        Ok(!counts.contains_key("MISSED") && !counts.contains_key("DISPROVED"))
    }
}

/// On a machine without the workspace, the file goes into the current folder.
fn record_path(name: &str) -> PathBuf {
    let folder = Some(root().join("mutants/record")).filter(|folder| folder.is_dir());
    folder.unwrap_or_default().join(format!("{name}.jsonl"))
}
