//! The boundary to NVRTC. It yields machine code where it can, so that the driver need not be as
//! new as the compiler, and PTX for a virtual architecture.

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result, sys};

/// Proof that the library is present; without it cudarc would panic.
#[derive(Clone)]
pub struct Nvrtc {
    pub version: String,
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
        Ok(Self { version: format!("{major}.{minor}") })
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
