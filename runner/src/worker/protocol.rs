//! The messages between the runner and a worker. `docs/protocol.md` is their specification.

use std::collections::BTreeMap;
use std::io::{BufRead, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kernproof_gpu::Hardware;
use kernproof_reference::call::Call;
use kernproof_reference::{Buffer, DType, Params, Precision, typed};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::declared::Declarations;

pub const VERSION: u32 = 1;
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A worker's first line.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hello {
    pub protocol: u32,
    #[serde(default)]
    pub device: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Hardware>,
    /// The compute capability, as 10 * major + minor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capability: Option<u32>,
    /// Why the worker cannot serve on this machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unavailable: Option<String>,
    #[serde(default, skip_serializing_if = "Declarations::is_absent")]
    pub operations: Declarations,
    /// Any text that changes when the kernels do, such as a hash of their source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<Adapter>,
}

/// Where a Python worker found its kernels.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Adapter {
    /// Either the file or the module is set.
    pub file: Option<PathBuf>,
    pub module: Option<String>,
    /// The function that was picked, or an empty text for all.
    pub function: String,
    /// The files of kernproof's package that the adapter needs.
    pub package: Vec<String>,
    /// The version of each known library that it loaded.
    #[serde(default)]
    pub libraries: BTreeMap<String, String>,
}

/// Followed by the bytes of every extent of every buffer.
#[derive(Debug, Serialize, Deserialize)]
pub struct CallRequest {
    #[serde(flatten)]
    pub call: Call,
    pub buffers: Vec<BufferShape>,
    /// The outputs that a kernel need not produce.
    #[serde(default)]
    pub optional: Vec<String>,
    /// Also time the call.
    pub time: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct BufferShape {
    pub bytes: usize,
    /// Start and end of each part that holds data.
    pub extents: Vec<(usize, usize)>,
    /// An unmapped page is to follow its last byte.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fenced: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "lowercase", deny_unknown_fields)]
#[expect(clippy::large_enum_variant, reason = "one reply exists at a time")]
pub enum Reply {
    /// Followed by the bytes of every extent of the listed buffers.
    Done {
        #[serde(default)]
        buffers: Vec<usize>,
        /// Outputs in a type of the kernel's own choice. Their packed bytes come last.
        #[serde(default)]
        retyped: Vec<(String, DType)>,
        #[serde(default)]
        omitted: Vec<String>,
        /// What the worker did in the kernel's place, such as `paging`.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        not_tested: Vec<String>,
        /// The inputs and parameters that the kernel asked for by name, present or not.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        looked_up: Vec<String>,
        #[serde(default)]
        precision: Option<Precision>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        ms: Option<f64>,
        /// Of an operation without tensors.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        result: Option<Params>,
    },
    Unsupported {
        reason: String,
    },
    /// The kernel returned something that cannot be an output.
    Wrong {
        reason: String,
    },
    Failed {
        reason: String,
        /// Otherwise the worker is replaced, since a fault may have spoilt its device.
        #[serde(default)]
        healthy: bool,
    },
}

impl BufferShape {
    pub fn of(buffer: &Buffer) -> Self {
        let extents = buffer.extents().iter().map(|extent| (extent.start, extent.end)).collect();
        Self { bytes: buffer.bytes().len(), extents, fenced: buffer.is_fenced }
    }

    pub fn receive(&self, input: &mut impl Read) -> Result<Buffer> {
        let extents = self.extents.iter().map(|&(start, end)| start..end).collect();
        let mut buffer = Buffer::new(self.bytes, extents)?;
        buffer.is_fenced = self.fenced;
        let read = buffer.extents_mut().try_for_each(|(_, bytes)| input.read_exact(bytes));
        read.context("the bytes of a buffer ended early")?;
        Ok(buffer)
    }
}

pub fn send<'a>(
    output: &mut impl Write,
    message: &impl Serialize,
    buffers: impl IntoIterator<Item = &'a Buffer>,
) -> Result<()> {
    output.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    for buffer in buffers {
        buffer
            .extents()
            .iter()
            .try_for_each(|extent| output.write_all(&buffer.bytes()[extent.clone()]))?;
    }
    Ok(output.flush()?)
}

/// `None` at the end of the stream.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<Option<T>> {
    let mut line = Vec::new();
    if input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    ensure!(line.ends_with(b"\n"), "a message was cut off, or is past the limit of 1 MiB");
    let Ok(json) = serde_json::from_slice::<Value>(&line) else {
        let start: String = String::from_utf8_lossy(&line).trim_end().chars().take(80).collect();
        bail!("expected a line of JSON, found {start:?}; a worker's own output belongs on stderr");
    };
    Ok(Some(typed::decode(json)?))
}
