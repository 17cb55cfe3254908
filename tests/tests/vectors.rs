//! The reference and the verdict against outputs of other people's implementations.
//!
//! The vectors are not part of the project. They are read from `KERNPROOF_VECTORS`.

use std::path::{Path, PathBuf};

use kernproof_reference::DType;
use kernproof_tests::{File, Run, kernproof};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

const QWEN35: &[&str] = &[
    "30 layers (0, 1, 2, ...): no operation for linear attention",
    "10 layers (3, 7, 11, ...): model-qwen3_5_moe-global: 16Q/2KV, head size 256\n",
];
const GLM53: &[&str] = &[
    "34 layers (0, 1, 2, ...): no operation for linear",
    "11 layers (3, 7, 11, ...): no operation",
];

/// Each model config, and a phrase for each kind of layer that it has.
const CONFIGS: [(&str, &[&str]); 17] = [
    ("deepseek-v3.2", &["61 layers (0, 1, 2, ...): no operation for sparse latent"]),
    (
        "deepseek-v4-flash",
        &["64Q/1KV, head size 512, window 128, sinks", "41 layers (2, 3, 4, ...): no operation"],
    ),
    (
        "deepseek-v4.1-flash",
        &["64Q/1KV, head size 512, window 128, sinks", "38 layers (2, 3, 4, ...): no operation"],
    ),
    (
        "gemma-4-26b-a4b",
        &["16Q/8KV, head size 256, scale 1, window 1024\n", "16Q/2KV, head size 512, scale 1\n"],
    ),
    ("glm-5.2", &["78 layers (0, 1, 2, ...): no operation for sparse latent"]),
    ("glm-5.3-flash", GLM53),
    ("glm-5.3-flash-flattened", GLM53),
    ("glm5-next-default", GLM53),
    (
        "gpt-oss-120b",
        &[
            "(0, 2, 4, ...): model-gpt_oss-local: 64Q/8KV, head size 64, window 128, sinks",
            "64, sinks",
        ],
    ),
    (
        "inkling-default",
        &[
            "64Q/16KV, head size 128, scale 0.0078125, window 512, relative logits of extent 512",
            "64Q/8KV, head size 128, scale 0.0078125, relative logits of extent 1024",
        ],
    ),
    ("inkling-small", &["35 layers (0, 1, 2, ...)", "7 layers (5, 11, 17, ...)"]),
    ("llama-3.1-8b", &["32Q/8KV, head size 128\n"]),
    ("mistral-default", &["32Q/8KV, head size 128, window 4096\n"]),
    (
        "qwen3-30b-a3b-fp8",
        &["48 layers (0, 1, 2, ...): model-qwen3_moe-global: 32Q/4KV, head size 128\n"],
    ),
    ("qwen3.5-35b-a3b", QWEN35),
    ("qwen3.6-35b-a3b-fp8-derived", QWEN35),
    ("qwen3.6-35b-a3b-nvfp4", QWEN35),
];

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

            let trial = Trial::test(name, move || {
                check(&path);
                Ok(())
            });
            trials.push(trial);
        }
    }
    for (name, kinds) in CONFIGS {
        let path = root.join(format!("configs/{name}.json"));
        let missing = !path.exists();
        let trial = Trial::test(format!("configs/{name}"), move || {
            let summary = kernproof!("list", "--model", path).finish().expect(0, kinds).stderr;
            assert_eq!(summary.lines().count(), kinds.len(), "{summary}");
            Ok(())
        });
        trials.push(trial.with_ignored_flag(missing));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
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
