//! Where a machine may keep NVRTC.

use std::env::{current_exe, split_paths, var_os};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::python;

/// The library's names, the newest first.
const NAMES: &[&str] = match cfg!(windows) {
    true => &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll"],
    false => &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"],
};
const LIBRARY_PATH: &str = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
/// Where the wheels of CUDA 13 and of CUDA 12 put it.
const IN_WHEELS: [&str; 2] = match cfg!(windows) {
    true => ["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin"],
    false => ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"],
};
const IN_TOOLKITS: [&str; 2] = if cfg!(windows) { ["bin/x64", "bin"] } else { ["lib64", "lib"] };

/// The file that `KERNPROOF_NVRTC` names, which rules out all others.
pub fn named() -> Option<PathBuf> {
    var_os("KERNPROOF_NVRTC").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// The files to try, in order. The last are bare names for the system's loader, and may not exist.
pub fn candidates() -> impl Iterator<Item = PathBuf> {
    let on_path = var_os(LIBRARY_PATH).unwrap_or_default();
    // Python is started only if nothing before its wheels fits.
    let environments = [own_packages, python_packages].into_iter().flat_map(|list| list());
    let wheels = environments.flat_map(|folder| IN_WHEELS.map(|inner| folder.join(inner)));
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(var_os).map(PathBuf::from);
    let toolkits = toolkits.chain(["/usr/local/cuda".into()]);
    let toolkits = toolkits.flat_map(|folder| IN_TOOLKITS.map(|inner| folder.join(inner)));
    let folders = Vec::from_iter(split_paths(&on_path)).into_iter().chain(wheels).chain(toolkits);
    let files = folders
        .filter(|folder| !folder.as_os_str().is_empty())
        .flat_map(|folder| NAMES.iter().map(move |name| folder.join(name)));
    files.filter(|file| file.is_file()).chain(NAMES.iter().map(PathBuf::from))
}

/// The packages of the environment that this binary was installed into, which need not be active.
fn own_packages() -> Vec<PathBuf> {
    let binary = current_exe().unwrap_or_default();
    let Some(prefix) = binary.parent().and_then(Path::parent) else { return Vec::new() };
    let versions = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let folders = versions.map(|entry| entry.path()).chain([prefix.join("Lib")]);
    folders.map(|folder| folder.join("site-packages")).collect()
}

fn python_packages() -> Vec<PathBuf> {
    // The current folder is on that path as an empty entry, and must not supply a library.
    let script = "import sys; print(*filter(None, sys.path), sep='\\n')";
    let mut python = Command::new(python::interpreter());
    python.args(["-c", script]).env("PYTHONIOENCODING", "utf-8").stdin(Stdio::null());
    let listed = python.output().map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed).lines().map(PathBuf::from).collect()
}
