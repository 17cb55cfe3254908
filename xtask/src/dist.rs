//! Builds what is shipped: the wheel, and the very binary that it carries.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn build(root: &Path, maturin_arguments: &[OsString]) -> Result<()> {
    run(Command::new("bash").arg(root.join("scripts/wheel")).args(maturin_arguments))?;
    let built = root.join("target/wheels").read_dir()?.next();
    let wheel = built.context("scripts/wheel left no wheel")??;

    let (dist, unpacked) = (root.join("target/dist"), root.join("target/wheels/unpacked"));
    run(Command::new(kernproof_gpu::python::interpreter())
        .args(["-m", "zipfile", "--extract"])
        .arg(wheel.path())
        .arg(&unpacked))?;
    if dist.exists() {
        std::fs::remove_dir_all(&dist)?;
    }
    std::fs::create_dir(&dist)?;
    let name = format!("kernproof{}", std::env::consts::EXE_SUFFIX);
    let scripts = unpacked.join(format!("kernproof-{}.data/scripts", env!("CARGO_PKG_VERSION")));
    let (binary, shipped_wheel) = (dist.join(&name), dist.join(wheel.file_name()));
    std::fs::rename(scripts.join(name), &binary).context("the wheel carries no binary")?;
    std::fs::rename(wheel.path(), &shipped_wheel)?;
    std::fs::remove_dir_all(unpacked)?;
    #[cfg(unix)]
    std::fs::set_permissions(&binary, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;

    println!("{}\n{}", binary.display(), shipped_wheel.display());
    Ok(())
}

fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}
