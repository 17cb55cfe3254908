//! Lists the ready adapters, with the versions of the libraries that they would call.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::cli::Exit;
use crate::python::{self, Package, ReadyAdapter};
use crate::report::say;

/// A library, as the Python that runs the adapters finds it.
#[derive(Deserialize)]
struct Library {
    name: String,
    version: Option<String>,
    /// Why it cannot be used, and what to install.
    problem: Option<String>,
}

pub fn execute() -> Result<Exit> {
    let found = libraries();
    let none = BTreeMap::new();
    let libraries = found.as_ref().unwrap_or(&none);
    let mut rows = vec![["--backend".to_owned(), "library".to_owned(), "kernels".to_owned()]];
    for adapter in ReadyAdapter::all() {
        rows.push([adapter.name.clone(), state_of(adapter, libraries), adapter.kernels.clone()]);
    }
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let (name_width, state_width) = (width(0), width(1));
    for [name, state, kernels] in &rows {
        say(&format!("{name:name_width$}  {state:state_width$}  {kernels}"));
    }

    let python = python::interpreter();
    say(&format!(
        "\nAdapters run under {}, or the KERNPROOF_PYTHON that you set.",
        python.display()
    ));
    // A library may be listed with several oldest versions. The first is the newest.
    let mut unusable = Vec::from_iter(libraries.values().filter(|one| one.problem.is_some()));
    unusable.dedup_by_key(|library| &library.name);
    unusable.iter().filter_map(|library| library.problem.as_deref()).for_each(say);
    found.context("cannot tell what is installed")?;
    Ok(Exit::Success)
}

/// The adapter's first library, unless another one is the obstacle. Every adapter needs PyTorch.
fn state_of(adapter: &ReadyAdapter, libraries: &BTreeMap<String, Library>) -> String {
    let keys = adapter.libraries.iter().map(String::as_str).chain(["torch"]);
    let needed = Vec::from_iter(keys.filter_map(|key| libraries.get(key)));
    let obstacle = needed.iter().find(|library| library.problem.is_some());
    match obstacle.or(needed.first()) {
        None => "unknown".to_owned(),
        Some(Library { name, version: None, .. }) => format!("{name}: missing"),
        Some(Library { name, version: Some(version), problem: Some(_) }) => {
            format!("{name} {version}: too old")
        }
        Some(Library { name, version: Some(version), .. }) => format!("{name} {version}"),
    }
}

fn libraries() -> Result<BTreeMap<String, Library>> {
    let package = Package::unpack()?;
    let python = python::interpreter();
    let output = package.command("adapters._libraries")?.output();
    let output = output.with_context(|| format!("cannot start {}", python.display()))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} ended with {}: {errors}", python.display(), output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}
