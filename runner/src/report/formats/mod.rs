//! The documents that are made of a run's results, and the folder that holds them all.

mod failures;
mod html;
mod junit;
mod markdown;
mod plot;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{JsonLines, Record, Summary, stored};
use crate::files::{self, AtomicFile};

type Render = fn(&Summary, &[Record]) -> Result<String>;

#[derive(clap::Args)]
pub struct Documents {
    /// Write JUnit XML, for a CI system
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Write Markdown that fits in a comment on a pull request
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write one self-contained HTML page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

/// The reports of calls that were made elsewhere, and so have no plan and no back end.
#[derive(clap::Args)]
pub struct Reports {
    /// Write one line of JSON per call
    #[arg(long, value_name = "FILE")]
    jsonl: Option<PathBuf>,
    #[command(flatten)]
    documents: Documents,
}

/// The folder of a qualification.
pub struct Folder(PathBuf);

impl Documents {
    fn wanted(&self) -> impl Iterator<Item = (&Path, Render)> {
        let all: [(_, Render); 3] = [
            (&self.junit, junit::render),
            (&self.markdown, markdown::render),
            (&self.html, html::render),
        ];
        all.into_iter().filter_map(|(path, render)| Some((path.as_deref()?, render)))
    }

    /// Each flag that was given, with its path.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let all =
            [("--junit", &self.junit), ("--markdown", &self.markdown), ("--html", &self.html)];
        all.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)))
    }

    /// Fails now, not after the run, if one cannot be written.
    pub fn check(&self) -> Result<()> {
        self.wanted().try_for_each(|(path, _)| AtomicFile::check(path))
    }

    /// One that fails does not keep the others from being written.
    pub fn write(&self, summary: &Summary, records: &[Record]) -> Result<()> {
        let write = |(path, render): (_, Render)| {
            AtomicFile::write_whole(path, render(summary, records)?.as_bytes())
        };
        self.wanted().map(write).fold(Ok(()), Result::and)
    }
}

impl Reports {
    /// Each flag that was given, with its path.
    pub fn paths(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        self.jsonl.iter().map(|path| ("--jsonl", path.as_path())).chain(self.documents.paths())
    }

    /// Fails if a report cannot be written.
    pub fn begin(&self) -> Result<JsonLines> {
        files::check_different(self.paths())?;
        self.documents.check()?;
        JsonLines::create(self.jsonl.as_deref())
    }

    pub fn finish(&self, jsonl: JsonLines, records: &[Record]) -> Result<()> {
        jsonl.finish().and(self.documents.write(&Summary::of_run(None, records), records))
    }
}

impl Folder {
    pub fn at(path: &Path) -> Self {
        Self(path.into())
    }

    pub fn create(path: &Path) -> Result<Self> {
        std::fs::create_dir_all(path).with_context(|| files::cannot_write(path))?;
        Ok(Self::at(path))
    }

    pub fn results(&self) -> PathBuf {
        self.0.join("results.jsonl")
    }

    pub fn summary(&self) -> PathBuf {
        self.0.join("qualification.json")
    }

    pub fn page(&self) -> PathBuf {
        self.0.join("index.html")
    }

    /// Writes everything but the results themselves.
    pub fn write(&self, summary: &Summary, records: &[Record]) -> Result<()> {
        let json = serde_json::to_string_pretty(summary)? + "\n";
        AtomicFile::write_whole(&self.summary(), json.as_bytes())?;
        let named = |name| Some(self.0.join(name));
        Documents {
            junit: named("junit.xml"),
            markdown: named("summary.md"),
            html: Some(self.page()),
        }
        .write(summary, records)
    }
}

impl Record {
    pub(crate) fn write_all(path: &Path, records: &[Self]) -> Result<()> {
        AtomicFile::write_whole(path, stored::lines(records)?.as_bytes())
    }
}
