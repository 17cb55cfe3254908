//! What planning needs to know of a GPU.

use std::{fmt, str::FromStr};

use anyhow::{Context, Result, ensure};

/// The compute capabilities that every kernel is compiled for in CI, as 10 * major + minor.
const CAPABILITIES: [u32; 7] = [80, 86, 89, 90, 100, 103, 120];

#[derive(Clone, Copy, Debug)]
pub struct Target {
    /// The name that tuned configs are found by; empty for a typical or emulated GPU.
    pub device: &'static str,
    /// 10 * major + minor
    pub capability: u32,
    pub multiprocessors: usize,
    /// The most that one block can opt in to.
    pub shared_bytes: usize,
}

impl Target {
    /// A typical GPU of each capability.
    pub fn all() -> [Self; 7] {
        CAPABILITIES.map(Self::typical)
    }

    pub fn typical(capability: u32) -> Self {
        let shared_kib = match capability {
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        };
        Self { device: "", capability, multiprocessors: 100, shared_bytes: shared_kib << 10 }
    }

    /// Whether it has FP8 tensor cores.
    pub fn has_fp8(&self) -> bool {
        self.capability >= 89
    }

    /// Whether it has `wgmma`, which no later GPU does.
    pub fn is_hopper(&self) -> bool {
        self.capability == 90
    }

    pub fn name(&self) -> String {
        format!("SM {}", Capability(self.capability))
    }

    /// This GPU with the instructions and the shared memory of an older one.
    pub(super) fn emulating(self, Capability(capability): Capability) -> Result<Self> {
        if capability == self.capability {
            return Ok(self);
        }
        let older = Self::typical(capability);
        ensure!(
            capability < self.capability,
            "{} cannot emulate the newer {}",
            self.name(),
            older.name()
        );
        ensure!(capability != 90, "the `wgmma` of SM 9.0 runs on no other GPU");
        Ok(Self {
            multiprocessors: self.multiprocessors,
            shared_bytes: older.shared_bytes.min(self.shared_bytes),
            ..older
        })
    }
}

/// 10 * major + minor, written as 8.6.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability(pub u32);

impl FromStr for Capability {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_named = |sm: &u32| {
            [Self(*sm).to_string(), sm.to_string(), format!("sm_{sm}")]
                .contains(&text.to_lowercase())
        };
        let known = CAPABILITIES.map(|sm| Self(sm).to_string()).join(", ");
        CAPABILITIES
            .into_iter()
            .find(is_named)
            .map(Self)
            .with_context(|| format!("expected a compute capability: {known}"))
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0 / 10, self.0 % 10)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_older_gpu_is_emulated() {
        let hopper = Target { device: "H100", ..Target::typical(90) };
        let ampere = hopper.emulating("8.6".parse().unwrap()).unwrap();
        assert_eq!((ampere.device, ampere.has_fp8(), ampere.shared_bytes), ("", false, 99 << 10));
        assert!(hopper.emulating(Capability(100)).is_err());
        assert!(Target::typical(100).emulating(Capability(90)).is_err());
    }
}
