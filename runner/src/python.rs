//! The Python package, which the binary carries so that adapters work without the wheel.

use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use kernproof_cases::Source;
pub use kernproof_gpu::python::interpreter;
use serde::Deserialize;
use tempfile::TempDir;

static PACKAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/$PYTHON_PACKAGE");

/// An adapter that ships with the package, and that `--backend` takes by name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadyAdapter {
    pub name: String,
    /// A module of `kernproof.adapters`, and after a colon a function if it has several kernels.
    target: String,
    pub libraries: Vec<String>,
    pub kernels: String,
}

impl ReadyAdapter {
    pub fn all() -> &'static [Self] {
        #[derive(Deserialize)]
        struct List {
            adapter: Vec<ReadyAdapter>,
        }
        static LIST: LazyLock<List> = LazyLock::new(|| {
            let text = source("adapters/ready.toml").expect("the list is built in");
            toml::from_str(text).expect("a test reads the built-in list")
        });
        &LIST.adapter
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        Self::all().iter().find(|adapter| adapter.name == name)
    }

    /// The faults of its library that are known, if there are any.
    pub fn known_failures(&self) -> Option<Source> {
        let name = format!("adapters/known/{}.toml", self.name);
        let text = source(&name).ok()?.to_owned();
        Some(Source { name: format!("kernproof/{name}"), text })
    }

    /// What follows `python:` in the name of the same back end.
    pub fn target(&self) -> String {
        format!("kernproof.adapters.{}", self.target)
    }
}

/// A copy of the package on disk, for as long as the value lives.
pub struct Package(TempDir);

impl Package {
    pub fn unpack() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("kernproof-python").tempdir();
        let folder = folder.context("no temporary folder for the Python package")?;
        write(&PACKAGE, &folder.path().join("kernproof"))
            .context("unpacking the Python package")?;
        Ok(Self(folder))
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    /// Runs a module of the package under the [`interpreter`].
    pub fn command(&self, module: &str) -> Result<Command> {
        let inherited = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let inherited = inherited.iter().flat_map(std::env::split_paths);
        let mut command = Command::new(interpreter());
        command.env(
            "PYTHONPATH",
            std::env::join_paths([self.0.path().into()].into_iter().chain(inherited))?,
        );
        // The first release did not set this, and refuses the keys that greetings have gained since.
        command.env("KERNPROOF_RUNNER", env!("CARGO_PKG_VERSION"));
        command.env("KERNPROOF_BINARY", std::env::current_exe()?);
        command.args(["-m", &format!("kernproof.{module}")]);
        Ok(command)
    }
}

/// The text of one of the package's files.
pub fn source(path: &str) -> Result<&'static str> {
    PACKAGE
        .get_file(path)
        .and_then(|file| file.contents_utf8())
        .with_context(|| format!("the package has no {path}"))
}

fn write(folder: &Dir, root: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(root.join(folder.path()))?;
    for file in folder.files().filter(|file| file.path().extension().is_some_and(|end| end == "py"))
    {
        std::fs::write(root.join(file.path()), file.contents())?;
    }
    folder.dirs().try_for_each(|inner| write(inner, root))
}
