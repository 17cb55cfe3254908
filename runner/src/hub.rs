//! Finds a model's config by its path, or by its name on the Hugging Face Hub.
//!
//! The hub's own Python client does the download, so its settings and its login apply. Without that
//! client, and in offline mode, the config must already be in the client's cache.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};

use crate::files;
use crate::python::Package;

/// The exit code of `_fetch_config.py` if the client is not installed.
const NO_CLIENT: i32 = 3;

/// `owner/model`, and after an `@` a branch, a tag or a commit.
struct HubName<'a> {
    repository: &'a str,
    revision: &'a str,
}

/// A path that exists is taken as it is, and so is one that cannot be a name on the hub.
pub fn locate(config: &Path) -> Result<PathBuf> {
    let Some(name) = HubName::parse(config).filter(|_| !config.exists()) else {
        return Ok(config.to_owned());
    };
    let found = || -> Result<PathBuf> {
        let is_offline = variable("HF_HUB_OFFLINE").is_some_and(|value| {
            ["1", "on", "yes", "true"]
                .iter()
                .any(|word| value.as_os_str().eq_ignore_ascii_case(word))
        });
        if is_offline {
            return name.cached().context("HF_HUB_OFFLINE is set");
        }
        match name.fetched()? {
            Some(path) => Ok(path),
            None => name.cached().context("a download needs `pip install huggingface_hub`"),
        }
    };
    let place = config.display();
    found().with_context(|| format!("{place} is no file or folder, and was not found on the hub"))
}

impl<'a> HubName<'a> {
    fn parse(config: &'a Path) -> Option<Self> {
        let text = config.to_str()?;
        let (repository, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (owner, model) = repository.split_once('/')?;
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_file = model.to_lowercase().ends_with(".json");
        let is_name = is_word(owner) && is_word(model) && revision.split('/').all(is_word);
        (is_name && !is_file).then_some(Self { repository, revision })
    }

    /// `None` if there is no Python, or it lacks the client.
    fn fetched(&self) -> Result<Option<PathBuf>> {
        let package = Package::unpack()?;
        let mut command = package.command("_fetch_config")?;
        command.args([self.repository, self.revision]).stdin(Stdio::null());
        let Ok(output) = command.output() else { return Ok(None) };
        let [printed, errors] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        match output.status.code() {
            Some(0) => Ok(Some(printed.lines().last().unwrap_or_default().into())),
            Some(NO_CLIENT) => Ok(None),
            _ => bail!("{}", errors.trim().lines().last().unwrap_or("the client failed")),
        }
    }

    fn cached(&self) -> Result<PathBuf> {
        let cache = cache_folder().context("there is no home folder; set HF_HUB_CACHE")?;
        let folder = cache.join(format!("models--{}", self.repository.replace('/', "--")));
        // A branch or a tag is a file that holds a commit's hash.
        let reference = files::read(&folder.join("refs").join(self.revision), 1).ok();
        let commit = reference.map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
        let snapshot = folder.join("snapshots").join(commit.as_deref().unwrap_or(self.revision));
        let config = snapshot.join("config.json");
        ensure!(config.is_file(), "the cache {} does not hold its config.json", cache.display());
        Ok(config)
    }
}

fn cache_folder() -> Option<PathBuf> {
    let caches =
        || variable("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
    let own = variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE"));
    let folder = own.or_else(|| Some(home()?.join("hub")))?;
    match folder.strip_prefix("~") {
        Ok(rest) => Some(std::env::home_dir()?.join(rest)),
        Err(_) => Some(folder),
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}
