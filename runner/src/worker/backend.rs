//! The names of back ends, and the commands that start them.

use std::fmt;
use std::process::Command;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use kernproof_gpu::cpu::Cpu;
use kernproof_gpu::cuda::Cuda;
use kernproof_reference::typed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Builtin {
    Cpu,
    Cuda,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BackendName {
    Builtin(Builtin),
    /// A program and its arguments, which speaks the worker protocol.
    Exec(Vec<String>),
}

impl Builtin {
    pub fn open(self) -> Result<Box<dyn kernproof_gpu::Backend>> {
        Ok(match self {
            Self::Cpu => Box::new(Cpu),
            Self::Cuda => Box::new(Cuda::open()?),
        })
    }
}

impl BackendName {
    pub fn command(&self) -> Result<Command> {
        let (program, arguments) = match self {
            Self::Builtin(_) => (std::env::current_exe()?, vec!["worker".into(), self.to_string()]),
            Self::Exec(words) => (words[0].clone().into(), words[1..].to_vec()),
        };
        let mut command = Command::new(program);
        command.args(arguments);
        Ok(command)
    }
}

impl FromStr for BackendName {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match (name, name.split_once(':')) {
            ("cpu", _) => Self::Builtin(Builtin::Cpu),
            ("cuda", _) => Self::Builtin(Builtin::Cuda),
            (_, Some(("exec", command))) => {
                let words = shell_words::split(command)?;
                words.first().context("`exec:` needs a command")?;
                Self::Exec(words)
            }
            _ => bail!(typed::unknown("back end", name, ["cpu", "cuda", "exec:COMMAND"])),
        })
    }
}

impl fmt::Display for BackendName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(Builtin::Cpu) => f.write_str("cpu"),
            Self::Builtin(Builtin::Cuda) => f.write_str("cuda"),
            Self::Exec(words) => write!(f, "exec:{}", shell_words::join(words)),
        }
    }
}
