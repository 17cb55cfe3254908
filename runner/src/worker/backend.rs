//! The names of back ends, and the commands that start them.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use kernproof_gpu::cpu::Cpu;
use kernproof_gpu::cuda::{Capability, Cuda};
use kernproof_gpu::wgpu::Wgpu;
use kernproof_reference::typed;

use crate::python::{Package, ReadyAdapter};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Builtin {
    Cpu,
    Cuda,
    Wgpu,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendName {
    Builtin(Builtin),
    /// `cuda`, choosing and compiling as an older GPU would.
    Emulated(Capability),
    /// A file, a module or a ready adapter.
    Python(String),
    /// A program and its arguments, which speaks the worker protocol.
    Exec(Vec<String>),
}

impl Builtin {
    pub fn open(
        self,
        device: Option<usize>,
        capability: Option<Capability>,
    ) -> Result<Box<dyn kernproof_gpu::Backend>> {
        Ok(match self {
            Self::Cpu => Box::new(Cpu),
            Self::Cuda => Box::new(Cuda::open(device, capability)?),
            Self::Wgpu => Box::new(Wgpu::open(device)?),
        })
    }
}

impl BackendName {
    /// `--device` can pick its GPU.
    pub fn has_devices(&self) -> bool {
        matches!(self, Self::Builtin(Builtin::Cuda | Builtin::Wgpu) | Self::Emulated(_))
    }

    /// `package` is unpacked if it is needed, and must outlive the process.
    pub fn command(&self, device: Option<usize>, package: &mut Option<Package>) -> Result<Command> {
        let (mut command, arguments) = match self {
            Self::Builtin(_) => {
                (Command::new(std::env::current_exe()?), vec!["worker".into(), self.to_string()])
            }
            Self::Emulated(capability) => (
                Command::new(std::env::current_exe()?),
                vec!["worker".into(), "cuda".into(), capability.to_string()],
            ),
            Self::Exec(words) => (Command::new(&words[0]), words[1..].to_vec()),
            Self::Python(name) => {
                let target = ReadyAdapter::named(name).map_or(name.clone(), ReadyAdapter::target);
                let unpacked = package.take().map_or_else(Package::unpack, Ok)?;
                (package.insert(unpacked).command("_worker")?, vec![target])
            }
        };
        command.args(arguments).args(device.map(|number| format!("--device={number}")));
        Ok(command)
    }
}

impl FromStr for BackendName {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match (name, name.split_once(':')) {
            ("cpu", _) => Self::Builtin(Builtin::Cpu),
            ("cuda", _) => Self::Builtin(Builtin::Cuda),
            ("wgpu", _) => Self::Builtin(Builtin::Wgpu),
            (_, Some(("cuda", capability))) => Self::Emulated(capability.parse()?),
            (_, Some(("python", target))) => {
                ensure!(!target.is_empty(), "`python:` needs a file or a module");
                Self::Python(target.into())
            }
            (_, Some(("exec", command))) => {
                let words = shell_words::split(command)?;
                words.first().context("`exec:` needs a command")?;
                Self::Exec(words)
            }
            _ if ReadyAdapter::named(name).is_some() => Self::Python(name.into()),
            _ if name.ends_with(".py") => bail!("a Python adapter is named `python:{name}`"),
            _ => {
                let kinds = ["cpu", "cuda", "wgpu", "python:FILE_OR_MODULE", "exec:COMMAND"];
                let ready = ReadyAdapter::all().iter().map(|adapter| adapter.name.as_str());
                bail!(typed::unknown("back end", name, kinds.into_iter().chain(ready)))
            }
        })
    }
}

impl fmt::Display for BackendName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(Builtin::Cpu) => f.write_str("cpu"),
            Self::Builtin(Builtin::Cuda) => f.write_str("cuda"),
            Self::Builtin(Builtin::Wgpu) => f.write_str("wgpu"),
            Self::Emulated(capability) => write!(f, "cuda:{capability}"),
            Self::Python(target) => write!(f, "python:{target}"),
            Self::Exec(words) => write!(f, "exec:{}", shell_words::join(words)),
        }
    }
}
