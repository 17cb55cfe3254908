//! The reference and the verdict against outputs of other people's implementations.
//!
//! The vectors are not part of the project. They are read from `KERNPROOF_VECTORS`.

use std::path::{Path, PathBuf};

use kernproof_reference::{DType, Operation};
use kernproof_tests::{File, Run, kernproof};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

fn main() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let root =
        workspace.join(std::env::var_os("KERNPROOF_VECTORS").unwrap_or("../shared/vectors".into()));
    let mut trials = Vec::new();
    for folder in ["attention", "formats"] {
        let Ok(entries) = root.join(folder).read_dir() else {
            let name = format!("{folder} (no vectors; set KERNPROOF_VECTORS)");
            trials.push(
                Trial::test(name, || Err("the folder is missing".into())).with_ignored_flag(true),
            );
            continue;
        };
        let mut paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
        paths.sort();
        for path in paths {
            let name = format!("{folder}/{}", path.file_stem().unwrap().display());
            let unimplemented = !is_implemented(&File::read(&path));
            let trial = Trial::test(name, move || {
                check(&path);
                Ok(())
            });
            trials.push(trial.with_ignored_flag(unimplemented));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn is_implemented(vector: &File) -> bool {
    let case: Value = serde_json::from_str(&vector.metadata["case"]).unwrap();
    Operation::named(case["op"].as_str().unwrap()).is_ok_and(|op| {
        case["params"].as_object().unwrap().keys().all(|key| op.defaults().contains_key(key))
    })
}

fn check(path: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let result = folder.path().join("result.safetensors");
    kernproof!("eval", path, "-o", result).finish().expect(0, &[]);
    let (vector, ours) = (File::read(path), File::read(&result));

    let checks: Value = serde_json::from_str(&vector.metadata["check"]).unwrap();
    for (name, check) in checks.as_object().unwrap() {
        let (want, got) =
            (&vector.tensors[&format!("out.{name}")], &ours.tensors[&format!("out.{name}")]);
        assert_eq!(got.shape, want.shape, "{name}");
        assert!(got.dtype == DType::F64 || got.dtype == want.dtype, "{name} is {}", got.dtype);
        let tolerance = |key: &str| check[key].as_f64().unwrap_or(0.0);
        for (at, (got, want)) in got.values.iter().zip(&want.values).enumerate() {
            let near = want.is_finite()
                && (got - want).abs() <= tolerance("atol") + tolerance("rtol") * want.abs();
            assert!(
                near || got == want || (got.is_nan() && want.is_nan()),
                "{name}[{at}]: {got} != {want}"
            );
        }
    }

    // The outside implementation is an honest kernel, and so is ours.
    kernproof!("verify", path).finish().expect(0, &["1 pass"]);
    kernproof!("eval", path, "-o", result, "--backend", "cpu").finish().expect(0, &[]);
    kernproof!("verify", result).finish().expect(0, &["1 pass"]);
}
