//! Assembles kernel sources, and compiles them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use include_dir::{Dir, File, include_dir};
use xxhash_rust::xxh3::xxh3_128;

use super::args;
use super::cache::Cache;
use super::nvrtc::{self, Needs, Nvrtc, Release};

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// The text of each `.cu` and `.cuh` file, by its path in `kernels/`.
pub type Sources = BTreeMap<String, String>;

pub fn embedded_sources() -> Sources {
    let text = |file: &File| String::from_utf8_lossy(file.contents()).into_owned();
    let files = SOURCES.files().chain(SOURCES.dirs().flat_map(Dir::files));
    files.map(|file| (file.path().to_string_lossy().replace('\\', "/"), text(file))).collect()
}

/// One build of `kernels/NAME.cu`, whose entry point is NAME. `hopper_NAME` is in `kernels/hopper/`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub(super) name: &'static str,
    /// The declaration of `Args`, and of any other code that the host writes.
    pub(super) args: String,
    pub(super) defines: Vec<(&'static str, usize)>,
}

impl std::fmt::Display for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

impl Kernel {
    pub(super) fn new(name: &'static str, args: String) -> Self {
        Self { name, args, defines: Vec::new() }
    }

    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The whole source, with the headers that it uses pasted in.
    fn source(&self, sources: &Sources) -> Result<String> {
        let defines = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        let mut text = args::prelude() + &self.args + &defines.collect::<String>();
        paste(sources, &format!("{}.cu", self.name.replace("hopper_", "hopper/")), &mut text)?;
        Ok(text)
    }
}

/// Pasting knows nothing of `#if`, so each copy of a file gets a guard for its `#pragma once`.
fn paste(sources: &Sources, file: &str, text: &mut String) -> Result<()> {
    let source = sources.get(file).with_context(|| format!("no kernel source {file}"))?;
    let guard = file.replace(['.', '/'], "_");
    *text += &format!("#ifndef {guard}\n#define {guard}\n#line 1 \"{file}\"\n");
    for (number, line) in (1..).zip(source.lines()) {
        if let Some(header) = line.strip_prefix("#include ") {
            paste(sources, header.trim_matches('"'), text)?;
            *text += &format!("#line {number} \"{file}\"\n");
        } else if line != "#pragma once" {
            *text += line;
        }
        text.push('\n');
    }
    *text += "#endif\n";
    Ok(())
}

#[derive(Clone)]
pub struct Compiler {
    nvrtc: &'static Nvrtc,
    sources: Sources,
    cache: Cache,
    hasty: bool,
    /// It yields PTX, which the driver turns into the machine code of a newer GPU.
    portable: bool,
}

impl Compiler {
    /// Caches in `KERNPROOF_CACHE`, or in the user's cache folder.
    pub fn new() -> Result<Self> {
        Self::fitting(None)
    }

    pub(super) fn fitting(needs: Option<Needs>) -> Result<Self> {
        Ok(Self {
            nvrtc: nvrtc::choose(needs)?,
            sources: embedded_sources(),
            cache: Cache::locate(),
            hasty: false,
            portable: needs.is_some_and(|needs| needs.is_ptx),
        })
    }

    /// Optimises less, where NVRTC can, for code that will not be run.
    pub fn hasty(self) -> Self {
        Self { hasty: self.nvrtc.release >= Release(13, 0), ..self }
    }

    pub fn with_sources(self, sources: Sources) -> Self {
        Self { sources, ..self }
    }

    pub fn version(&self) -> String {
        self.nvrtc.release.to_string()
    }

    /// Machine code for one compute capability.
    pub fn cubin(&self, kernel: &Kernel, capability: u32) -> Result<Vec<u8>> {
        let Build { source, options, name } = self.build(kernel, capability)?;
        self.cache.read_or_make(&name, || {
            let cubin = self.nvrtc.compile(&source, &options);
            cubin.with_context(|| format!("compiling {kernel} for sm_{capability}"))
        })
    }

    /// Whether the cache lacks the kernel, could keep it, and nobody is compiling it.
    pub(super) fn is_wanting(&self, kernel: &Kernel, capability: u32) -> bool {
        self.build(kernel, capability).is_ok_and(|build| self.cache.is_wanting(&build.name))
    }

    fn build(&self, kernel: &Kernel, capability: u32) -> Result<Build> {
        let source = kernel.source(&self.sources)?;
        // `wgmma` is in the instruction set of 9.0 alone.
        let suffix = if capability == 90 { "a" } else { "" };
        let family = if self.portable { "compute" } else { "sm" };
        let mut options = vec![
            format!("--gpu-architecture={family}_{capability}{suffix}"),
            "--std=c++17".to_owned(),
        ];
        options.extend(self.hasty.then(|| "--Ofast-compile=max".to_owned()));
        let key = xxh3_128(format!("{} {options:?}\n{source}", self.nvrtc.release).as_bytes());
        let name = format!("{}-sm{capability}-{key:032x}.cubin", kernel.name);
        Ok(Build { source, options, name })
    }
}

struct Build {
    source: String,
    options: Vec<String>,
    /// The name under which the cache keeps it.
    name: String,
}
