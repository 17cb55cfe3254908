//! The reference and the verdict against outputs of other people's implementations.
//!
//! The vectors are not part of the project. They are read from `KERNPROOF_VECTORS`.

use std::path::{Path, PathBuf};

use kernproof_reference::DType;
use kernproof_tests::{File, Run, kernproof, read_lines};
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

const QWEN35: &[&str] = &[
    "30 layers (0, 1, 2, ...): model-qwen3_5_moe-gdn: 16K/32V heads of 128 x 128, softplus gate",
    "10 layers (3, 7, 11, ...): model-qwen3_5_moe-global: 16Q/2KV, head size 256\n",
];
const GLM53: &[&str] = &[
    "34 layers (0, 1, 2, ...): model-glm5_next-kda: 64K/64V heads of 128 x 128, bounded gate",
    "11 layers (3, 7, 11, ...): model-glm5_next-kpool: 64 heads on latent rows of 512/512, scale 0.062500, pools of",
];

/// Each model config, and a phrase for each kind of layer that it has.
/// Configs that name their layers in unusual ways, each with a phrase of every line of its summary.
const MODELS: [(&str, &[&str]); 8] = [
    (
        "deepseek-v4-flash-saved-again",
        &["64Q/1KV, head size 512, window 128, sinks", "deepseek_v4-csa", "deepseek_v4-hca"],
    ),
    (
        "gemma-4-26b-saved-again",
        &["16Q/8KV, head size 256, scale 1, window 1024\n", "16Q/2KV, head size 512, scale 1\n"],
    ),
    (
        "kimi-k3",
        &[
            "69 layers (0, 1, 2, ...): model-kimi_linear-kda: 96K/96V heads of 128 x 128, bounded gate",
            "24 layers (3, 7, 11, ...): model-kimi_linear-mla: 96 heads",
            "93 layers (0, 1, 2, ...): no operation for attention over the outputs of earlier layers",
        ],
    ),
    (
        "llama-4-scout",
        &[
            "36 layers (0, 1, 2, ...): model-llama4-chunked: 40Q/8KV, head size 128, chunks of 8192",
            "12 layers (3, 7, 11, ...): model-llama4-global",
        ],
    ),
    (
        "mimo-v2-flash",
        &[
            "9 layers (0, 5, 11, ...): model-mimo_v2_flash-global: 64Q/4KV, head size 192\n",
            "39 layers (1, 2, 3, ...): model-mimo_v2_flash-local: 64Q/8KV, head size 192, window 129, sinks",
        ],
    ),
    (
        "minimax-m3",
        &[
            "3 layers (0, 1, 2): model-minimax_m3-global: 64Q/4KV",
            "57 layers (3, 4, 5, ...): no operation for block-sparse attention",
            "is not known",
        ],
    ),
    (
        "nemotron-3-ultra",
        &[
            "nemotron_h-mamba: 8K/256V heads of 128 x 64",
            "moe without attention",
            "nemotron_h-global: 64Q/2KV, head size 128\n",
        ],
    ),
    (
        "nemotron-super-49b",
        &[
            "49 layers (0, 1, 2, ...): model-nemotron-nas-global: 64Q/8KV",
            "31 layers",
            "is not known",
        ],
    ),
];

const CONFIGS: [(&str, &[&str]); 17] = [
    (
        "deepseek-v3.2",
        &[
            "61 layers (0, 1, 2, ...): model-deepseek_v32-dsa: 128 heads on latent rows of 576/512, scale 0.135234, top 2048",
        ],
    ),
    (
        "deepseek-v4-flash",
        &[
            "64Q/1KV, head size 512, window 128, sinks",
            "21 layers (2, 4, 6, ...): model-deepseek_v4-csa",
            "20 layers (3, 5, 7, ...): model-deepseek_v4-hca",
        ],
    ),
    (
        "deepseek-v4.1-flash",
        &[
            "64Q/1KV, head size 512, window 128, sinks",
            "18 layers (2, 3, 4, ...): model-deepseek_v41-ratio2",
            "20 layers (20, 21, 22, ...): model-deepseek_v41-ratio1",
        ],
    ),
    (
        "gemma-4-26b-a4b",
        &["16Q/8KV, head size 256, scale 1, window 1024\n", "16Q/2KV, head size 512, scale 1\n"],
    ),
    (
        "glm-5.2",
        &[
            "78 layers (0, 1, 2, ...): model-glm_moe_dsa-dsa: 64 heads on latent rows of 576/512, scale 0.062500",
        ],
    ),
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
    for folder in [
        "attention",
        "formats",
        "sparse-mla",
        "pages",
        "turboquant",
        "fp8-gemm-moe",
        "attention-layer",
        "weights",
        "linear-attention",
    ] {
        let Ok(entries) = root.join(folder).read_dir() else {
            let name = format!("{folder} (no vectors; set KERNPROOF_VECTORS)");
            trials.push(
                Trial::test(name, || Err("the folder is missing".into())).with_ignored_flag(true),
            );
            continue;
        };
        let mut paths: Vec<PathBuf> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| {
            path.extension().is_some_and(|end| end == "safetensors" || end == "jsonl")
        });
        paths.sort();
        for path in paths {
            let name = format!("{folder}/{}", path.file_stem().unwrap().display());

            let trial = Trial::test(name, move || {
                if path.extension().is_some_and(|end| end == "jsonl") {
                    check_lines(&path)
                } else {
                    check(&path)
                }
                Ok(())
            });
            trials.push(trial);
        }
    }
    let configs = CONFIGS.map(|config| ("configs", config));
    for (folder, (name, kinds)) in configs.into_iter().chain(MODELS.map(|model| ("models", model)))
    {
        let path = root.join(format!("{folder}/{name}.json"));
        let missing = !path.exists();
        let trial = Trial::test(format!("{folder}/{name}"), move || {
            let summary = kernproof!("list", "--model", path).finish().expect(0, kinds).stderr;
            assert_eq!(summary.lines().count(), kinds.len(), "{summary}");
            Ok(())
        });
        trials.push(trial.with_ignored_flag(missing));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn check_lines(path: &Path) {
    let (vectors, printed) =
        (read_lines(path), kernproof!("eval", path).finish().expect(0, &[]).stdout);
    assert_eq!(printed.lines().count(), vectors.len());
    for (vector, line) in vectors.iter().zip(printed.lines()) {
        let ours: Value = serde_json::from_str(line).unwrap();
        for (key, want) in vector["expect"].as_object().unwrap() {
            let agrees =
                if key == "error" { ours[key].is_string() } else { ours.get(key) == Some(want) };
            assert!(agrees, "{}: `{key}` should be {want} in {ours}", vector["name"]);
        }
    }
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
        let sorted = |values: &[f64]| {
            let mut values = values.to_vec();
            let rows = values.chunks_mut(want.shape[want.shape.len() - 1].max(1));
            rows.filter(|_| check == "set").for_each(|row| row.sort_by(f64::total_cmp));
            values
        };
        let tolerance = |key: &str| check[key].as_f64().unwrap_or(0.0);
        for (at, (got, want)) in sorted(&got.values).iter().zip(&sorted(&want.values)).enumerate() {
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
