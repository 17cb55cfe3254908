//! The Python package, which the binary carries so that adapters work without the wheel.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use tempfile::TempDir;

static PACKAGE: Dir = include_dir!("$CARGO_MANIFEST_DIR/$PYTHON_PACKAGE");

/// The ready adapters: a name, and the module or function that it stands for.
pub const READY: &[(&str, &str)] = &[
    ("sdpa-math", "kernproof.adapters.sdpa:math"),
    ("sdpa-flash", "kernproof.adapters.sdpa:flash"),
    ("sdpa-efficient", "kernproof.adapters.sdpa:efficient"),
    ("sdpa-cudnn", "kernproof.adapters.sdpa:cudnn"),
    ("flex", "kernproof.adapters.flex"),
    ("transformers-inkling", "kernproof.adapters.transformers_inkling"),
    ("jax", "kernproof.adapters.jax_attention"),
    ("vllm-triton", "kernproof.adapters.vllm_triton"),
    ("modelopt", "kernproof.adapters.modelopt_triton"),
    ("torch-topk", "kernproof.adapters.torch_topk"),
    ("torch-scaled-mm", "kernproof.adapters.torch_scaled_mm:promoted"),
    ("torch-scaled-mm-fast", "kernproof.adapters.torch_scaled_mm:fast"),
    ("triton-example", "kernproof.adapters.triton_example"),
    ("ggml", "kernproof.adapters.ggml"),
    ("mlx", "kernproof.adapters.mlx"),
    ("onnxruntime", "kernproof.adapters.onnxruntime:standard_attention"),
    ("onnxruntime-gqa", "kernproof.adapters.onnxruntime:group_query_attention"),
    ("onnxruntime-mha", "kernproof.adapters.onnxruntime:multi_head_attention"),
];

/// A copy of the package on disk, for as long as the value lives.
pub struct Package(TempDir);

impl Package {
    pub fn unpack() -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("kernproof-python").tempdir();
        let folder = folder.context("no temporary folder for the Python package")?;
        write(&PACKAGE, &folder.path().join("kernproof"))
            .context("unpacking the Python package")?;
        Ok(Self(folder))
    }

    /// Runs a module of the package under `KERNPROOF_PYTHON`, or the `python3` on PATH.
    pub fn command(&self, module: &str) -> Result<Command> {
        let inherited = std::env::var_os("PYTHONPATH").filter(|path| !path.is_empty());
        let inherited = inherited.iter().flat_map(std::env::split_paths);
        let mut command = Command::new(interpreter());
        command.env(
            "PYTHONPATH",
            std::env::join_paths([self.0.path().into()].into_iter().chain(inherited))?,
        );
        command.args(["-m", &format!("kernproof.{module}")]);
        Ok(command)
    }
}

pub fn interpreter() -> OsString {
    std::env::var_os("KERNPROOF_PYTHON").filter(|name| !name.is_empty()).unwrap_or("python3".into())
}

/// The text of one of the package's files.
pub fn source(path: &str) -> Result<&'static str> {
    PACKAGE
        .get_file(path)
        .and_then(|file| file.contents_utf8())
        .with_context(|| format!("the package has no {path}"))
}

fn write(folder: &Dir, root: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(root.join(folder.path()))?;
    for file in folder.files().filter(|file| file.path().extension().is_some_and(|end| end == "py"))
    {
        std::fs::write(root.join(file.path()), file.contents())?;
    }
    folder.dirs().try_for_each(|inner| write(inner, root))
}
