//! A whole model: its list of kernels, their verdicts, and where its config comes from.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use kernproof_cases::{Catalog, Instance, Model, Tier};
use kernproof_gpu::cuda::{self, Target};
use kernproof_tests::{Run, kernproof, read_lines};
use rstest::rstest;
use serde_json::{Value, json};

use crate::{Scratch, model};

const PUBLISHED: [(&str, &str); 6] = [
    ("Inkling Small", "inkling-small"),
    ("Gemma 4 26B-A4B", "gemma-4-26b-a4b"),
    ("Qwen3.6-35B-A3B-FP8", "qwen3.6-35b-a3b-fp8"),
    ("GLM-5.3-Flash", "glm-5.3-flash"),
    ("DeepSeek V4 Flash", "deepseek-v4-flash"),
    ("gpt-oss-120b", "gpt-oss-120b"),
];

fn published(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("data/models/{name}.json"))
}

/// One small layer with experts.
fn small(quantization: Value) -> String {
    let config = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 64, "num_experts": 4, "num_experts_per_tok": 2,
        "moe_intermediate_size": 128, "vocab_size": 320, "rope_theta": 1e6, "quantization_config": quantization,
    });
    config.to_string()
}

/// The cases of a model that `cuda` has no launch plan for on an H100.
fn refused_by_cuda(config: &Path, ranks: usize, filters: &[String], tier: Tier) -> Vec<String> {
    let catalog = Catalog::load_with(&[], Some(&Model::read(config, ranks).unwrap())).unwrap();
    let mut refused = Vec::new();
    for case in catalog.select(filters, tier).unwrap() {
        let Instance { memory, calls } = case.build(0).unwrap();
        // A later step may read what an earlier one has yet to write.
        if let Err(why) = cuda::check_support(&calls[0], &memory, &Target::typical(90)) {
            refused.push(format!("{}: {why}", case.id));
        }
    }
    refused
}

#[test]
fn the_manual_says_what_is_covered_in_each_published_model() {
    let lists = PUBLISHED.map(|(_, name)| {
        let printed = kernproof!("model", published(name), "--json").finish().expect(0, &[]).stdout;
        let list: Value = serde_json::from_str(&printed).unwrap();
        assert_eq!(list["version"], 1);
        list["kernels"].as_array().unwrap().clone()
    });
    let row_of = |kernel: &Value| match kernel["operation"].as_str() {
        Some(op) => (false, format!("`{op}`")),
        None => (true, kernel["name"].as_str().unwrap().to_owned()),
    };
    let titles = PUBLISHED.map(|(title, _)| title).join(" | ");
    let mut table = format!("| | {titles} |\n| --- |{}\n", " :-: |".repeat(PUBLISHED.len()));
    for row in BTreeSet::from_iter(lists.iter().flatten().map(row_of)) {
        let cell = |list: &Vec<Value>| match list.iter().filter(|one| row_of(one) == row).count() {
            0 => " |".to_owned(),
            _ if row.0 => " not covered |".to_owned(),
            count => format!(" {count} |"),
        };
        table += &format!("| {} |{}\n", row.1, String::from_iter(lists.iter().map(cell)));
    }
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/models.md");
    let page = std::fs::read_to_string(page).unwrap().replace('\r', "");
    assert!(page.contains(&format!("\n{table}\n")), "docs/models.md should have:\n{table}");
}

#[rstest]
#[ignore = "builds every weight of six models, which takes minutes"]
fn cuda_serves_the_published_models(#[values(1, 8)] ranks: usize) {
    for (_, name) in PUBLISHED {
        assert_eq!(refused_by_cuda(&published(name), ranks, &[], Tier::Full), [""; 0]);
    }
}

fn compressed(weights: Value, inputs: Value) -> Value {
    let group = json!({"targets": ["Linear"], "weights": weights, "input_activations": inputs});
    json!({"quant_method": "compressed-tensors", "config_groups": {"group_0": group}})
}

#[rstest]
#[case(json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), "fp8_block_gemm")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}), "fp8_quantize")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}), "fused_moe")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "W8A16_FP8"}), "fused_moe")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "block_quantize")]
#[case(json!({"quant_method": "modelopt", "quant_algo": "MXFP8"}), "block_quantize")]
#[case(json!({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": false, "desc_act": true}), "weight_dequantize")]
#[case(json!({"quant_method": "awq", "bits": 4, "group_size": 128}), "weight_dequantize")]
#[case(compressed(json!({"num_bits": 8, "strategy": "channel"}), json!({"num_bits": 8, "strategy": "token", "dynamic": true})), "fused_moe")]
#[case(compressed(json!({"type": "float", "num_bits": 4, "group_size": 32}), json!({"type": "float", "num_bits": 4, "group_size": 32})), "block_quantize")]
#[case(compressed(json!({"type": "float", "num_bits": 4, "group_size": 16}), Value::Null), "weight_dequantize")]
fn each_format_gives_cases_that_pass_and_that_cuda_serves(
    #[case] quantization: Value,
    #[case] op: &str,
) {
    let scratch = Scratch::new();
    let config = scratch.file("config.json", small(quantization));
    let filter = "*/*{projection,experts,quantizer,weights,fp8-cache}*/*";
    let mut command = kernproof!("run", filter, "--model", config, "--tier=full", "--backend=cpu");
    let run = command.arg("--deny-unsupported").report().expect(0, &[]);
    assert!(run.records.iter().any(|record| record["op"] == op));
    assert!(run.records.iter().all(|record| record["loose"].is_null()));
    assert_eq!(refused_by_cuda(&config, 1, &[filter.to_owned()], Tier::Full), [""; 0]);
}

fn verdict(folder: &Path, kernel: &str, backend: &str) -> Value {
    let summary = std::fs::read(folder.join("qualification.json")).unwrap();
    let summary: Value = serde_json::from_slice(&summary).unwrap();
    let kernels = summary["model"]["kernels"].as_array().unwrap();
    kernels.iter().find(|one| one["name"] == kernel).unwrap()["verdicts"][backend].clone()
}

#[test]
fn each_report_has_a_verdict_for_each_kernel() {
    let scratch = Scratch::new();
    let (method, folder) = ("<b>new|</b>", scratch.path("whole"));
    let config = scratch.file("config.json", small(json!({"quant_method": method})));
    for shard in ["1", "2"] {
        let mut command = kernproof!("qualify", "--model", config, "--backend=cpu", "--repeat=1");
        command.args(["--shard", &format!("{shard}/2"), "-o"]).arg(scratch.path(shard));
        command.finish().expect(0, &["kernels of qwen3_moe with --tp 1"]);
    }
    assert_eq!(verdict(&scratch.path("1"), "attention", "cpu"), "not-covered");
    let mut merge =
        kernproof!("report", "merge", scratch.path("1"), scratch.path("2"), "-o", folder);
    merge.finish().expect(0, &["cpu: 11 qualified, 0 failed, 7 not covered", method]);
    for (kernel, wanted) in
        [("attention", "qualified"), ("experts", "not-covered"), ("sampling", "not-covered")]
    {
        assert_eq!(verdict(&folder, kernel, "cpu"), wanted);
    }

    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    assert!(read("summary.md").contains("| `sampling` | - | not covered |"));
    assert!(read("summary.md").contains("<b>new¦</b>\" is not understood `` |"));
    assert!(read("index.html").contains("&lt;b&gt;new|") && !read("index.html").contains(method));
    let junit = read("junit.xml");
    let junit = roxmltree::Document::parse(&junit).unwrap();
    let is_skipped = |start: &str| {
        let is_named = |node: &roxmltree::Node| {
            node.attribute("name").is_some_and(|name| name.starts_with(start))
        };
        junit
            .descendants()
            .find(is_named)
            .unwrap()
            .children()
            .any(|node| node.has_tag_name("skipped"))
    };
    assert_eq!(["sampling (", "attention ("].map(is_skipped), [true, false]);
}

#[test]
fn the_first_line_of_a_report_lists_the_kernels() {
    let scratch = Scratch::new();
    let config = scratch.file("config.json", small(Value::Null));
    let list = kernproof!("model", config, "--json").finish().expect(0, &["not_covered"]).stdout;
    let list: Value = serde_json::from_str(&list).unwrap();
    let check = |report: &Path| {
        let lines = read_lines(report);
        assert_eq!(lines[0]["model"], list);
        assert!(lines.len() > 1 && lines[1..].iter().all(|line| line.get("model").is_none()));
    };
    let parts = ["1", "2"].map(|shard| {
        let part = scratch.path(shard);
        let mut command = kernproof!("run", "--model", config, "--backend=cpu", "--jsonl", part);
        command.args(["--shard", &format!("{shard}/2")]).finish().expect(0, &[]);
        let first = read_lines(&part).remove(0);
        scratch.file(shard, format!("{first}\n"));
        command.arg("--resume").finish().expect(0, &["resuming: 1 of"]);
        check(&part);
        part
    });

    let (whole, page) = (scratch.path("whole"), scratch.path("summary.md"));
    kernproof!("report", "merge", "-o", whole, "--markdown", page)
        .args(parts)
        .finish()
        .expect(0, &[]);
    check(&whole);
    assert!(std::fs::read_to_string(page).unwrap().contains("| `sampling` | - | not covered |"));
}

#[test]
fn a_kernel_that_is_wrong_or_unsupported_is_not_qualified() {
    let scratch = Scratch::new();
    let config = scratch.file("config.json", small(Value::Null));
    let backends = [model("write-nothing", "{}"), model("refuse", "{}"), "cpu".to_owned()];
    let folder = scratch.path("report");
    let mut command = kernproof!("qualify", "rope", "--model", config, "-o", folder);
    command.args(backends.iter().flat_map(|backend| ["--backend", backend]));
    command.finish().expect(1, &["2 unsupported"]);
    let verdicts = backends.map(|backend| verdict(&folder, "RoPE", &backend));
    assert_eq!(verdicts, ["failed", "not-covered", "qualified"]);
}

/// A cache as the hub's client leaves it, with a quantization in a file of its own.
fn fill_cache(scratch: &Scratch, cache: &str) {
    let folder = format!("{cache}/models--acme--small");
    for inner in ["refs", "snapshots/0123abc"] {
        std::fs::create_dir_all(scratch.path(&format!("{folder}/{inner}"))).unwrap();
    }
    scratch.file(&format!("{folder}/refs/main"), "0123abc");
    scratch.file(&format!("{folder}/snapshots/0123abc/config.json"), small(Value::Null));
    let side = json!({"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}});
    scratch.file(&format!("{folder}/snapshots/0123abc/hf_quant_config.json"), side.to_string());
}

/// A command that has no client, and knows of no cache but the one that `variable` leads to.
fn without_client(scratch: &Scratch, variable: &str, words: &[&str]) -> Command {
    let mut command = kernproof!(words[0]);
    for name in
        ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME", "HF_HUB_OFFLINE"]
    {
        command.env_remove(name);
    }
    command.env(variable, scratch.path("here")).env("KERNPROOF_PYTHON", scratch.path("no-python"));
    command.current_dir(scratch.path("")).args(&words[1..]);
    command
}

#[rstest]
#[case("HF_HUB_CACHE", "here", &["model", "acme/small"], "nvfp4 with nvfp4 activations")]
#[case("HF_HOME", "here/hub", &["list", "--model", "acme/small@0123abc"], "block_quantize/")]
#[case("XDG_CACHE_HOME", "here/huggingface/hub", &["pages", "acme/small@main"], "1 full layers")]
fn a_name_on_the_hub_is_found_in_the_cache(
    #[case] variable: &str,
    #[case] cache: &str,
    #[case] words: &[&str],
    #[case] phrase: &str,
) {
    let scratch = Scratch::new();
    fill_cache(&scratch, cache);
    without_client(&scratch, variable, words).finish().expect(0, &[phrase]);
    without_client(&scratch, variable, words)
        .env("HF_HUB_OFFLINE", "1")
        .finish()
        .expect(0, &[phrase]);
}

#[rstest]
#[case("acme/other", "pip install huggingface_hub")]
#[case("acme/small@v2", "does not hold its config.json")]
#[case("acme/config.json", "No such file")]
#[case("acme/small@../main", "No such file")]
fn a_model_that_is_nowhere_is_refused(#[case] name: &str, #[case] phrase: &str) {
    let scratch = Scratch::new();
    fill_cache(&scratch, "here");
    without_client(&scratch, "HF_HUB_CACHE", &["model", name]).finish().expect(2, &[name, phrase]);
}

#[rstest]
// A page of 64 packed rows has 64 x 584 bytes, and is padded to 65 x 576.
#[case(&["--kv-cache", "fp8_ds_mla"], 0, &["37,440", "1,728", "8,640", "32,832", "4,789,304,640 bytes"])]
#[case(&["--max-model-len", "256", "--tp", "8"], 0, &["1,024", "65,536", "8,704"])]
#[case(&["--memory", "1g"], 2, &["raise --memory"])]
#[case(&["--block-size", "64"], 2, &["no multiple of the 128 tokens"])]
#[case(&["--kv-cache", "turboquant_k8v4"], 2, &["has no cache in \"turboquant_k8v4\""])]
fn the_pages_of_deepseek_v4_are_counted(
    #[case] flags: &[&str],
    #[case] code: i32,
    #[case] phrases: &[&str],
) {
    kernproof!("pages", published("deepseek-v4-flash")).args(flags).finish().expect(code, phrases);
}
