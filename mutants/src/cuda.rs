//! Mutants made by patching the CUDA source. Each runs in a worker of its own, through `kernproof run`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use kernproof_cases::Tier;
use kernproof_gpu::Backend;
use kernproof_gpu::cuda::{Cuda, Sources, embedded_sources};
use rayon::prelude::*;

use crate::catalog_file::Patch;
use crate::record::{Catch, Row};
use crate::{Kind, catalog};

/// By `operation: what`.
pub fn patches() -> Result<BTreeMap<String, Patch>> {
    Ok(catalog::files()?.into_iter().flat_map(|(op, own)| catalog::named(op, own.cuda)).collect())
}

impl Patch {
    pub fn sources(&self) -> Result<Sources> {
        let Self { file, find, replace, .. } = self;
        let mut sources = embedded_sources();
        let text =
            sources.get_mut(file).with_context(|| format!("there is no kernel source {file}"))?;
        ensure!(
            text.matches(find).count() == 1,
            "{file} has `{find}` {} times",
            text.matches(find).count()
        );
        *text = text.replace(find, replace);
        Ok(sources)
    }
}

pub fn serve(name: &str) -> Result<()> {
    let sources =
        patches()?.get(name).with_context(|| format!("no mutant is named `{name}`"))?.sources()?;
    kernproof::serve(
        Cuda::open(None, None).map(|cuda| Box::new(cuda.with_sources(sources)) as Box<dyn Backend>),
    )
}

/// `kernproof` is the path of that program.
pub fn run(kernproof: &Path, is_wanted: impl Fn(&str) -> bool + Sync) -> Result<Vec<Row>> {
    drop(Cuda::open(None, None)?);
    let patches = Vec::from_iter(patches()?.into_iter().filter(|(name, _)| is_wanted(name)));
    let row = |(name, patch): &(String, Patch)| {
        let tiers = [Tier::Smoke, Tier::Full, Tier::Stress].into_iter();
        let caught = tiers
            .map(|tier| first_failure(kernproof, name, patch, tier))
            .find_map(Result::transpose);
        let caught = caught.transpose().with_context(|| name.clone())?;
        Ok(Row { caught, ..Row::new(name, Kind::Cuda, &patch.class) })
    };
    patches.par_iter().with_max_len(1).map(row).collect()
}

fn first_failure(kernproof: &Path, name: &str, patch: &Patch, tier: Tier) -> Result<Option<Catch>> {
    let report = tempfile::NamedTempFile::new()?;
    let own = std::env::current_exe()?;
    let worker =
        format!("exec:{}", shell_words::join([&own.to_string_lossy(), "cuda-worker", name]));
    let filter = patch.cases.as_deref().or(name.split(':').next()).unwrap_or_default();
    let arguments = [
        "run",
        filter,
        "--tier",
        &tier.to_string(),
        "--fail-fast",
        "--backend",
        &worker,
        "--jsonl",
    ];
    let output = Command::new(kernproof).args(arguments).arg(report.path()).output();
    let output = output.with_context(|| format!("cannot start {}", kernproof.display()))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    if output.status.success() || errors.contains("; try --tier") {
        return Ok(None);
    }
    ensure!(output.status.code() == Some(1), "{errors}");
    let lines = std::fs::read_to_string(report.path())?;
    let last: serde_json::Value = serde_json::from_str(lines.lines().last().unwrap_or_default())?;
    let text = |key: &str| last[key].as_str().unwrap_or_default().to_owned();
    ensure!(
        !text("reason").contains("compiling "),
        "the patch does not compile: {}",
        text("reason")
    );
    Ok(Some(Catch { tier, case: text("id"), crashes: text("status") != "wrong" }))
}
