//! Chooses an NVRTC that fits the GPU and its driver. With another, every case would crash, and the
//! GPU would get the blame.

#[allow(unsafe_code)]
mod library;
mod search;

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

pub use self::library::Nvrtc;
use super::{Capability, Target};

const OLDEST: Release = Release(12, 0);
/// The first release that has `mma.sync` on FP8.
const OLDEST_FOR_FP8: Release = Release(12, 4);
const LAST_OF_12: Release = Release(12, 9);

/// A version of CUDA, as major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub i32, pub i32);

/// What the compiled code is for.
#[derive(Clone, Copy)]
pub struct Needs {
    pub capability: u32,
    /// The newest CUDA that the driver runs.
    pub driver: Release,
    /// The driver gets PTX, as when it emulates an older GPU, and not machine code.
    pub is_ptx: bool,
}

/// The first library that meets the needs, or without any, the first that works. It stays loaded.
pub fn choose(needs: Option<Needs>) -> Result<&'static Nvrtc> {
    let advice = needs.map_or_else(|| install("nvidia-cuda-nvrtc"), |needs| needs.advice());
    if let Some(path) = search::named() {
        return Nvrtc::open(&path).and_then(|nvrtc| admit(nvrtc, needs)).with_context(|| {
            format!("KERNPROOF_NVRTC names {}, which does not fit", path.display())
        });
    }
    let mut refusals = Vec::new();
    for path in search::candidates() {
        let opened = Nvrtc::open(&path);
        if opened.is_err() && !path.exists() {
            continue;
        }
        match opened.and_then(|nvrtc| admit(nvrtc, needs)) {
            Ok(nvrtc) => return Ok(nvrtc),
            Err(why) => refusals.push((format!("{why:#}"), path)),
        }
    }
    // One library is often found in several ways.
    refusals.sort_by(|a, b| a.0.cmp(&b.0));
    refusals.dedup_by(|a, b| a.0 == b.0);
    let list = refusals.iter().map(|(why, path)| format!("{why} ({}); ", path.display()));
    match String::from_iter(list).as_str() {
        "" => bail!("NVRTC, which compiles the kernels, was not found; {advice}"),
        list => bail!("{list}{advice}"),
    }
}

fn admit(mut nvrtc: Nvrtc, needs: Option<Needs>) -> Result<&'static Nvrtc> {
    let release = nvrtc.release;
    ensure!(release >= OLDEST, "NVRTC {release} is older than {OLDEST}");
    needs.map_or(Ok(()), |needs| needs.check(release, &nvrtc.capabilities))?;
    nvrtc.load_builtins();
    let trial = nvrtc.compile("", &["--gpu-architecture=compute_80".into()]);
    trial.with_context(|| format!("NVRTC {release} cannot compile"))?;
    Ok(Box::leak(Box::new(nvrtc)))
}

impl Needs {
    fn check(&self, release: Release, capabilities: &[i32]) -> Result<()> {
        let (driver, sm) = (self.driver, Capability(self.capability));
        // Machine code runs on any driver of its major version.
        let is_runnable = if self.is_ptx { release <= driver } else { release.0 <= driver.0 };
        ensure!(is_runnable, "NVRTC {release} is newer than the driver, which runs CUDA {driver}");
        ensure!(
            capabilities.contains(&i32::try_from(self.capability)?),
            "NVRTC {release} cannot compile for SM {sm}"
        );
        ensure!(release >= self.oldest(), "NVRTC {release} lacks the FP8 products of SM {sm}");
        Ok(())
    }

    fn oldest(&self) -> Release {
        if Target::typical(self.capability).has_fp8() { OLDEST_FOR_FP8 } else { OLDEST }
    }

    /// The release that came with the driver knows every GPU that the driver knows.
    fn advice(&self) -> String {
        let newest = if self.driver.0 == 12 && !self.is_ptx { LAST_OF_12 } else { self.driver };
        if newest < self.oldest() {
            return format!("update the driver to one for CUDA {} or later", self.oldest());
        }
        let suffix = if newest.0 == 12 { "-cu12" } else { "" };
        install(&format!("nvidia-cuda-nvrtc{suffix}<{}", Release(newest.0, newest.1 + 1)))
    }
}

/// `scripts/setup` reads the wheel from this sentence.
fn install(wheel: &str) -> String {
    format!("run `pip install --upgrade \"{wheel}\"`")
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_is_a_wheel_whose_code_the_driver_runs() {
        let advice = |capability, driver, is_ptx| Needs { capability, driver, is_ptx }.advice();
        assert_eq!(advice(107, Release(13, 5), false), install("nvidia-cuda-nvrtc<13.6"));
        assert_eq!(advice(89, Release(12, 2), false), install("nvidia-cuda-nvrtc-cu12<12.10"));
        assert_eq!(advice(86, Release(12, 2), true), install("nvidia-cuda-nvrtc-cu12<12.3"));
        assert!(advice(89, Release(12, 2), true).contains("driver to one for CUDA 12.4"));
        assert!(advice(80, Release(11, 8), false).contains("driver to one for CUDA 12.0"));
    }
}
