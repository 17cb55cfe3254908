//! The boundary to NVRTC. It yields machine code where it can, so that the driver need not be as
//! new as the compiler, and PTX for a virtual architecture.

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result, sys};

/// Proof that the library is present; without it cudarc would panic.
#[derive(Clone)]
pub struct Nvrtc {
    pub version: String,
    release: (i32, i32),
    /// The compute capabilities that it compiles for.
    capabilities: Vec<i32>,
}

struct Program(sys::nvrtcProgram);

impl Nvrtc {
    pub fn load() -> Result<Self> {
        // SAFETY: this only tries to open the library.
        let present = unsafe { sys::is_culib_present() };
        ensure!(present, "NVRTC (libnvrtc) is not on the library path; see docs/backends.md");
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: both pointers are valid for writing.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
        ensure!(major >= 12, "NVRTC is {major}.{minor}; the kernels need 12 or later");
        let mut count = 0;
        // SAFETY: the list has room for as many numbers as NVRTC has just asked for.
        let capabilities = unsafe {
            sys::nvrtcGetNumSupportedArchs(&mut count).result()?;
            let mut capabilities = vec![0; usize::try_from(count)?];
            sys::nvrtcGetSupportedArchs(capabilities.as_mut_ptr()).result()?;
            capabilities
        };
        Ok(Self { version: format!("{major}.{minor}"), release: (major, minor), capabilities })
    }

    /// Otherwise every case would crash, and the GPU would get the blame. `driver` is the major
    /// version of the newest CUDA that the driver runs.
    pub fn require_fit(&self, capability: u32, driver: i32) -> Result<()> {
        let Self { version, release, capabilities } = self;
        let wheel = if driver > 12 { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
        let advice = format!("pip install --upgrade {wheel}, and see docs/backends.md");
        let sm = format!("SM {}.{}", capability / 10, capability % 10);
        ensure!(
            release.0 <= driver,
            "NVRTC {version} is newer than the driver, which runs CUDA {driver}; {advice}"
        );
        ensure!(
            capabilities.contains(&i32::try_from(capability)?),
            "NVRTC {version} cannot compile for {sm}; {advice}"
        );
        ensure!(
            capability != 89 || *release >= (12, 4),
            "NVRTC {version} lacks the FP8 products of {sm}; {advice}"
        );
        Ok(())
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let source = CString::new(source)?;
        let program = Program(result::create_program(&source, None)?);
        // SAFETY: `program` is live until the end of this function, and `cubin` has the size that
        // NVRTC asked for.
        unsafe {
            if let Err(error) = result::compile_program(program.0, options) {
                let log: Vec<u8> =
                    result::get_program_log(program.0)?.iter().map(|c| *c as u8).collect();
                bail!("{error}\n{}", String::from_utf8_lossy(&log).trim_end_matches('\0'));
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program.0, &mut size).result()?;
            if size == 0 {
                return Ok(result::get_ptx(program.0)?
                    .iter()
                    .map(|c| *c as u8)
                    .chain([0])
                    .collect());
            }
            let mut cubin = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is not used again.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::Nvrtc;

    fn refusal(release: (i32, i32), capability: u32, driver: i32) -> String {
        let version = format!("{}.{}", release.0, release.1);
        let nvrtc = Nvrtc { version, release, capabilities: vec![80, 86, 89, 90] };
        nvrtc.require_fit(capability, driver).err().map_or_else(String::new, |why| why.to_string())
    }

    #[test]
    fn a_compiler_that_does_not_fit_is_refused_with_the_wheel_to_install() {
        assert!(
            refusal((12, 6), 100, 13)
                .contains("for SM 10.0; pip install --upgrade nvidia-cuda-nvrtc,")
        );
        assert!(
            refusal((13, 0), 90, 12)
                .contains("runs CUDA 12; pip install --upgrade nvidia-cuda-nvrtc-cu12")
        );
        assert!(refusal((12, 1), 89, 12).contains("FP8 products of SM 8.9"));
        assert_eq!(refusal((12, 4), 89, 13), "");
        assert_eq!(refusal((13, 0), 90, 13), "");
    }
}
