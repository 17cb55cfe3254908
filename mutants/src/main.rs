//! `cargo xtask mutants`.

use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use clap::{Parser, Subcommand};
use kernproof_cases::{Case, Catalog, Space, Tier};
use kernproof_mutants::record::{self, Row};
use kernproof_mutants::{
    Mutant, cuda, honest, matrix, mutants, offers, page, proofs, root, sensitivity,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs the suite against wrong kernels, and prints which case catches which.
#[derive(Parser)]
#[command(bin_name = "cargo xtask mutants", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    task: Option<Task>,
    #[command(flatten)]
    selection: Selection,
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
struct Selection {
    /// Only the mutants whose names contain one of these
    #[arg(value_name = "TEXT")]
    texts: Vec<String>,
    /// Write the results to mutants/record/, in place of those of the same mutants
    #[arg(long)]
    record: bool,
}

#[derive(Subcommand)]
enum Task {
    /// Run the patched CUDA kernels; needs a GPU
    Cuda {
        #[command(flatten)]
        selection: Selection,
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
        /// Take the cases of the sweep, on the first seed alone
        #[arg(long, conflicts_with = "seeds")]
        sweep: bool,
        #[command(flatten)]
        selection: Selection,
    },
    /// Check that each case rejects zeros, and the result without each feature that it names
    #[command(alias = "earned")]
    Sensitivity {
        filters: Vec<String>,
        #[arg(long, default_value_t = Tier::Stress)]
        tier: Tier,
    },
    /// Probe each mutant on every small case that it fails, and check the precision that it is offered
    Offers {
        /// Only the mutants whose names contain one of these
        #[arg(value_name = "TEXT")]
        texts: Vec<String>,
        /// Only the cases that match
        #[arg(long = "case", value_name = "FILTER")]
        cases: Vec<String>,
        #[arg(long, default_value_t = Tier::Smoke)]
        tier: Tier,
        /// Probe the honest variants instead
        #[arg(long, conflicts_with = "texts")]
        honest: bool,
    },
    /// Count the cases of each operation's sweep
    Cover,
    /// Make the tables and the chart of docs/detection.md from the record
    Page,
    #[command(hide = true)]
    CudaWorker { name: String },
}

fn main() -> Result<ExitCode> {
    let cli = Cli::parse();
    // A mutant that crashes has been caught, which is no news. Only a panic that ends the run shows.
    static LAST_PANIC: Mutex<String> = Mutex::new(String::new());
    let last_panic = || LAST_PANIC.lock().unwrap_or_else(PoisonError::into_inner);
    panic::set_hook(Box::new(move |panic| *last_panic() = panic.to_string()));
    panic::catch_unwind(AssertUnwindSafe(|| run(cli))).map_err(|_| anyhow!("{}", last_panic()))?
}

fn run(cli: Cli) -> Result<ExitCode> {
    let is_clean = match cli.task {
        None => on_cpu(&cli)?,
        Some(Task::Cuda { selection, kernproof }) => {
            selection.finish("cuda", &cuda::run(&kernproof, |name| selection.wants(name))?)?
        }
        Some(Task::Honest { seed, seeds, sweep, selection }) => {
            let catalog = Catalog::load(&[])?;
            let (cases, seeds, file) = match sweep {
                true => (catalog.sample_of_sweep(&[], 1)?, 1, "honest-sweep"),
                false => (catalog.select(&[], Tier::Full)?, seeds, "honest"),
            };
            let seeds = seed.into()..u64::from(seed) + u64::from(seeds);
            let rows = honest::run(|name| selection.wants(name), cases, seeds)?;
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
            selection.save(file, &rows, |row| &row.variant)?;
            rows.iter().all(|row| row.accusations.is_empty())
        }
        Some(Task::Sensitivity { filters, tier }) => {
            let catalog = Catalog::load(&[])?;
            let cases = catalog.select(&filters, tier)?;
            let idle = sensitivity::idle_cases(&catalog, &cases);
            idle.iter().for_each(|line| println!("{line}"));
            println!(
                "{} of {} cases test what their ids say",
                cases.len() - idle.len(),
                cases.len()
            );
            idle.is_empty()
        }
        Some(Task::Offers { texts, cases, tier, honest }) => {
            let cases = Catalog::load(&[])?.select(&cases, tier)?;
            if honest {
                let (calls, complaints) = offers::of_honest_variants(&cases)?;
                complaints.iter().for_each(|line| println!("{line}"));
                println!("{calls} calls were measured, {} of them wrongly", complaints.len());
                complaints.is_empty()
            } else {
                print_offers(&Selection { texts, record: false }, &cases)?
            }
        }
        Some(Task::Cover) => {
            for spaces in Space::all()?.chunk_by(|a, b| a.op == b.op) {
                let sizes = Vec::from_iter(spaces.iter().map(|space| space.sweep().len()));
                println!("{:>6} {} {sizes:?}", sizes.iter().sum::<usize>(), spaces[0].op);
            }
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
    mutants.retain(|mutant| cli.selection.wants(&mutant.name));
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
    cli.selection.finish("cpu", &Vec::from_iter(matrix.into_iter().map(|(row, _)| row)))
}

/// Returns whether every offer was right.
fn print_offers(selection: &Selection, cases: &[Case]) -> Result<bool> {
    let mut mutants = mutants()?;
    mutants.retain(|mutant| selection.wants(&mutant.name));
    let precisions = offers::precisions()?;
    let all = offers::of_mutants(&mutants, cases, |_, _| true)?;
    for (Mutant { name, .. }, offers) in mutants.iter().zip(&all) {
        if precisions.contains_key(name) {
            println!(
                "{name}: its precision is offered for {} of {}",
                offers.right, offers.failures
            );
            offers.unexplained.iter().for_each(|id| println!("    nothing for {id}"));
        }
        offers.wrong.iter().for_each(|offer| println!("WRONG {name}: {offer}"));
    }
    let sum = |count: fn(&offers::Offers) -> usize| all.iter().map(count).sum::<usize>();
    let wrong = sum(|offers| offers.wrong.len());
    println!(
        "{} failures of {} mutants: {} right offers, {wrong} wrong ones",
        sum(|offers| offers.failures),
        mutants.len(),
        sum(|offers| offers.right)
    );
    Ok(wrong == 0)
}

impl Selection {
    fn wants(&self, name: &str) -> bool {
        self.texts.is_empty() || self.texts.iter().any(|text| name.contains(text))
    }

    /// With `--record`, writes the rows. The recorded rows of mutants that were not chosen stay.
    fn save<T>(&self, file: &str, rows: &[T], name: fn(&T) -> &String) -> Result<()>
    where
        T: Clone + Serialize + DeserializeOwned,
    {
        if !self.record {
            return Ok(());
        }
        let mut all = rows.to_vec();
        if !self.texts.is_empty() {
            all.extend(record::read(file)?.into_iter().filter(|row| !self.wants(name(row))));
        }
        all.sort_by(|a, b| name(a).cmp(name(b)));
        record::write(&record_path(file), &all)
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
        self.save(name, rows, |row| &row.mutant)?;
        Ok(!counts.contains_key("MISSED") && !counts.contains_key("DISPROVED"))
    }
}

/// On a machine without the workspace, the file goes into the current folder.
fn record_path(name: &str) -> PathBuf {
    let folder = Some(root().join("mutants/record")).filter(|folder| folder.is_dir());
    folder.unwrap_or_default().join(format!("{name}.jsonl"))
}
