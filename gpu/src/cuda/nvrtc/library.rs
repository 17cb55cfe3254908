//! The boundary to NVRTC. It yields machine code where it can, so that the driver need not be as
//! new as the compiler, and PTX for a virtual architecture.
//!
//! cudarc would load the first library that it meets, so these calls go to one that was chosen.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow, bail};
use cudarc::nvrtc::sys::nvrtcProgram;
use libloading::Library;

use super::Release;

pub struct Nvrtc {
    pub path: PathBuf,
    pub release: Release,
    /// The compute capabilities that it compiles for.
    pub capabilities: Vec<c_int>,
    library: Library,
    builtins: Option<Library>,
}

struct Program<'a>(&'a Nvrtc, nvrtcProgram);

/// Calls a function of NVRTC, whose signature is spelt out by the types of the arguments.
macro_rules! call {
    ($nvrtc:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        $nvrtc
            .library
            .get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name))
            .context(concat!("it has no ", stringify!($name)))
            .and_then(|function| $nvrtc.check(function($($argument),*)))
    };
}

impl Nvrtc {
    /// A path without a folder is left to the system's loader.
    pub fn open(path: &Path) -> Result<Self> {
        // SAFETY: a library of this name is NVRTC, whose initialisers need nothing from us.
        let library = unsafe { Library::new(path) }?;
        let mut nvrtc = Self {
            path: path.into(),
            release: Release(0, 0),
            capabilities: Vec::new(),
            library,
            builtins: None,
        };
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: these are the functions' signatures, each pointer is valid for writing, and the
        // list has room for as many numbers as NVRTC has just asked for.
        nvrtc.capabilities = unsafe {
            call!(nvrtc, nvrtcVersion(&mut major => *mut c_int, &mut minor => *mut c_int))?;
            call!(nvrtc, nvrtcGetNumSupportedArchs(&mut count => *mut c_int))?;
            let mut list = vec![0; usize::try_from(count)?];
            call!(nvrtc, nvrtcGetSupportedArchs(list.as_mut_ptr() => *mut c_int))?;
            list
        };
        nvrtc.release = Release(major, minor);
        Ok(nvrtc)
    }

    /// NVRTC loads a second library by name, and some wheels do not tell the loader where it is.
    /// Once it is loaded, the name is enough.
    pub fn load_builtins(&mut self) {
        let Release(major, minor) = self.release;
        let name = match cfg!(windows) {
            true => format!("nvrtc-builtins64_{major}{minor}.dll"),
            false => format!("libnvrtc-builtins.so.{major}.{minor}"),
        };
        // SAFETY: as for NVRTC itself. If it is missing, compiling says so.
        self.builtins = unsafe { Library::new(self.path.with_file_name(name)) }.ok();
    }

    pub fn compile(&self, source: &str, options: &[String]) -> Result<Vec<u8>> {
        let source = CString::new(source)?;
        let options = options.iter().map(|option| CString::new(option.as_str()));
        let options = options.collect::<Result<Vec<_>, _>>()?;
        let options = Vec::from_iter(options.iter().map(|option| option.as_ptr()));
        let mut handle = null_mut();
        // SAFETY: these are the functions' signatures, and the texts outlive the program.
        unsafe {
            call!(self, nvrtcCreateProgram(
                &mut handle => *mut nvrtcProgram,
                source.as_ptr() => *const c_char,
                null() => *const c_char,
                0 => c_int,
                null() => *const *const c_char,
                null() => *const *const c_char
            ))?;
        }
        let program = Program(self, handle);
        // SAFETY: likewise.
        let outcome = unsafe {
            call!(self, nvrtcCompileProgram(
                handle => nvrtcProgram,
                options.len() as c_int => c_int,
                options.as_ptr() => *const *const c_char
            ))
        };
        if let Err(error) = outcome {
            let log = program.output("ProgramLog")?;
            bail!("{error}\n{}", String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']));
        }
        let cubin = program.output("CUBIN")?;
        if cubin.is_empty() { program.output("PTX") } else { Ok(cubin) }
    }

    fn check(&self, status: c_int) -> Result<()> {
        type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
        if status == 0 {
            return Ok(());
        }
        // SAFETY: this is the function's signature, and it has a static text for any number.
        let text =
            unsafe { CStr::from_ptr(self.library.get::<Describe>("nvrtcGetErrorString")?(status)) };
        Err(anyhow!("{}", text.to_string_lossy()))
    }
}

impl Program<'_> {
    /// What `nvrtcGet{kind}` gives. A text ends with a zero byte.
    fn output(&self, kind: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(nvrtcProgram, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(nvrtcProgram, *mut u8) -> c_int;
        let Self(nvrtc, handle) = *self;
        let mut size = 0;
        // SAFETY: each kind of output has these two functions, and `bytes` has the size that NVRTC
        // asked for.
        unsafe {
            let measure = nvrtc.library.get::<Size>(&format!("nvrtcGet{kind}Size"))?;
            nvrtc.check(measure(handle, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                let get = nvrtc.library.get::<Get>(&format!("nvrtcGet{kind}"))?;
                nvrtc.check(get(handle, bytes.as_mut_ptr()))?;
            }
            Ok(bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the function's signature, and the program is not used again.
        let _ = unsafe { call!(self.0, nvrtcDestroyProgram(&mut self.1 => *mut nvrtcProgram)) };
    }
}
