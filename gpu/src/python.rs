//! The user's Python, which runs the adapters and may hold NVIDIA's wheels.

use std::ffi::OsString;

/// A virtual environment on Windows has no `python3`, and that name opens the app store there.
const DEFAULT: &str = if cfg!(windows) { "python" } else { "python3" };

/// `KERNPROOF_PYTHON`, or else the Python on PATH.
pub fn interpreter() -> OsString {
    std::env::var_os("KERNPROOF_PYTHON").filter(|name| !name.is_empty()).unwrap_or(DEFAULT.into())
}
