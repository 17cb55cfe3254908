//! Keeps Mesa quiet on a machine without a desktop.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Mesa looks for a Wayland display when it lists adapters, and prints errors if `XDG_RUNTIME_DIR` is not
/// set. With an absolute path for the display it fails in silence. Setting a variable is unsafe, so the
/// process starts again with it. If that fails, it goes on as it is.
pub fn restart_without_display() {
    let is_headless =
        ["XDG_RUNTIME_DIR", "WAYLAND_DISPLAY"].iter().all(|name| env::var_os(name).is_none());
    if let Some(own) = env::current_exe().ok().filter(|_| is_headless) {
        let mut args = env::args_os();
        let name = args.next().unwrap_or_default();
        let _ =
            Command::new(own).arg0(name).args(args).env("WAYLAND_DISPLAY", "/dev/null/none").exec();
    }
}
