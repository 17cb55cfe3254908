//! Compares the kernels that we list with the modules that transformers builds.

use std::collections::BTreeMap;

use kernproof_reference::{Inputs, Memory, Operation, Scope};
use rstest::rstest;
use serde::Deserialize;
use serde_json::{Value, json};

use super::lister::Cases;
use super::{KNOWN_TYPES, Kernel};
use crate::model::config::Config;
use crate::{Catalog, Model};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data");
/// The weights of these belong to the embeddings, hyper-connections, convolutions and pooling.
const JUDGED_ELSEWHERE: [&str; 10] = [
    "embed_tokens",
    "per_layer_model_projection",
    "per_layer_projection_norm",
    "embeddings",
    "_hc.",
    "hc_head",
    "conv1d",
    "compressor.kv_norm",
    "indexer.kv_norm",
    "compress_ape",
];

/// A line of the record that `peers/modules.py` writes.
#[derive(Deserialize)]
struct Recorded {
    config: Option<Value>,
    file: Option<String>,
    modules: Vec<Module>,
    /// For each table of RoPE: its pairs, and the sum of the roots of their frequencies.
    frequencies: Vec<(usize, f64)>,
}

#[derive(Debug, Deserialize)]
struct Module {
    name: String,
    layers: Vec<usize>,
    #[serde(default)]
    shape: Vec<u64>,
    #[serde(default)]
    bias: bool,
    #[serde(default)]
    norm: Value,
}

fn read(config: Value, ranks: usize) -> Model {
    Model::new("config.json".into(), &Config::new(config).unwrap(), ranks).unwrap()
}

fn published(file: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{DATA}/models/{file}")).unwrap()).unwrap()
}

fn record() -> Vec<(Model, Recorded)> {
    let text = std::fs::read_to_string(format!("{DATA}/transformers-modules.jsonl")).unwrap();
    let with_model = |line| {
        let line: Recorded = serde_json::from_str(line).unwrap();
        let config = line.config.clone().unwrap_or_else(|| published(line.file.as_ref().unwrap()));
        (read(config, 1), line)
    };
    text.lines().skip(1).map(with_model).collect()
}

fn is_within(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// Whether a kernel's cases have the sizes of the modules that it names.
fn has_sizes(model: &Model, kernel: &Kernel, modules: &[&Module]) -> bool {
    let cases = kernel.cases.as_deref().unwrap_or_default();
    let own = model.derived.iter().find(|one| cases.ends_with(&format!("/{}", one.name)));
    let Some(own) = own.map(|one| &one.cases) else { return true };
    let size = |key: &str| own.keys[key].as_u64().unwrap_or(1);
    let (columns, rows, params) = (size("in_features"), size("out_features"), &own.keys["params"]);
    match own.op {
        "linear" | "fp8_block_gemm" => {
            modules.iter().map(|module| module.shape[0]).sum::<u64>() == rows
                && modules.iter().all(|one| one.shape[1] == columns && own.keys["bias"] == one.bias)
        }
        "fused_moe" => {
            let matrices = if params["activation"] == "relu2" { 2 } else { 3 };
            let weights: u64 = modules.iter().map(|one| one.shape.iter().product::<u64>()).sum();
            let has_count = |one: &&Module| params["num_experts"] == one.shape[0];
            modules.iter().all(has_count)
                && weights == modules[0].shape[0] * matrices * columns * rows
        }
        "rms_norm" => modules.iter().all(|Module { name, norm, .. }| {
            let width = match own.keys["norm_weight"].as_str() {
                Some("none") => None,
                Some(_) => Some(size("norm_heads") * columns),
                None => Some(columns),
            };
            // transformers ignores the config's eps in these norms, and engines do not.
            let has_eps = norm["eps"] == params["eps"] || name.ends_with("_a_layernorm");
            let offsets =
                [&norm["offset"], &params["weight_offset"]].map(|it| it.as_f64().unwrap_or(0.0));
            norm["width"].as_u64() == width && has_eps && offsets[0] == offsets[1]
        }),
        "causal_conv1d" => modules.iter().all(|one| one.shape == [columns, 1, size("conv_width")]),
        _ => false,
    }
}

#[test]
fn each_weight_and_norm_of_transformers_has_a_kernel_of_its_size() {
    let record = record();
    let mut differences = BTreeMap::new();
    for (model, line) in &record {
        let list = &model.kernels;
        let mut differ =
            |name: &str, how| differences.insert(format!("{}: {name}", list.model_type), how);
        let is_in = |layers: &[usize], at: Option<&usize>| {
            at.map_or(layers.is_empty(), |at| layers.contains(at))
        };
        let places = |layers: &'_ [usize]| match layers {
            [] => vec![None],
            _ => layers.iter().copied().map(Some).collect(),
        };
        for kernel in list.kernels.iter().filter(|kernel| kernel.name != "LM head") {
            for at in places(&kernel.layers).into_iter().filter(|_| !kernel.modules.is_empty()) {
                let mut theirs = Vec::from_iter(&line.modules);
                theirs.retain(|one| is_in(&one.layers, at.as_ref()));
                theirs.retain(|one| kernel.modules.iter().any(|name| is_within(&one.name, name)));
                let exists = |name: &String| theirs.iter().any(|one| is_within(&one.name, name));
                if !kernel.modules.iter().all(exists) || !has_sizes(model, kernel, &theirs) {
                    differ(&kernel.name, format!("{} is not {theirs:?}", kernel.geometry));
                }
            }
        }
        for module in &line.modules {
            let is_listed = |at: Option<usize>| {
                let own = list.kernels.iter().filter(|kernel| is_in(&kernel.layers, at.as_ref()));
                own.flat_map(|kernel| &kernel.modules).any(|name| is_within(&module.name, name))
            };
            let is_elsewhere = JUDGED_ELSEWHERE.iter().any(|part| module.name.contains(part));
            if !is_elsewhere && !places(&module.layers).into_iter().all(is_listed) {
                differ(&module.name, "no kernel has it".to_owned());
            }
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
    for name in KNOWN_TYPES.split_whitespace() {
        assert!(record.iter().any(|(model, _)| model.kernels.model_type == name), "{name}");
    }
}

#[test]
fn the_frequencies_of_rope_are_those_of_transformers() {
    for (model, line) in record() {
        let own = model.derived.iter().filter(|one| one.cases.op == "rope_frequencies");
        let ours = Vec::from_iter(own.map(|one| frequencies(&one.cases)));
        let is_among = |list: &[(usize, f64)], (pairs, sum): &(usize, f64)| {
            list.iter().any(|other| other.0 == *pairs && (other.1 / sum - 1.0).abs() < 1e-5)
        };
        // A model builds a table for each kind of layer, even for one that it does not have.
        let agree = ours.iter().all(|one| is_among(&line.frequencies, one))
            && ours.is_empty() == line.frequencies.is_empty();
        assert!(agree, "{}: {ours:?}, not {:?}", model.kernels.model_type, line.frequencies);
    }
}

/// What the reference makes of a case of `rope_frequencies`, in the form of the record.
fn frequencies(cases: &Cases) -> (usize, f64) {
    let head_size = cases.ids[0].trim_start_matches("head").trim_end_matches("/normal");
    let mut params = cases.keys["params"].as_object().unwrap().clone();
    params.insert("head_dim".into(), head_size.parse::<usize>().unwrap().into());
    let memory = Memory::default();
    let inputs = Inputs::new(&memory, []).unwrap();
    let expected = Operation::named(cases.op).unwrap().expect(&params, &inputs, &Scope::default());
    let table = &expected.unwrap()[0].elements;
    (table.len(), table.iter().map(|element| element.value.sqrt()).sum())
}

#[rstest]
#[case("gpt-oss-120b.json", 8, "QKV projection", "640 x 2880, bf16, bias")]
#[case("gpt-oss-120b.json", 8, "output projection", "2880 x 512,")]
#[case("gpt-oss-120b.json", 8, "experts", "2880 x 384, mxfp4")]
#[case("gpt-oss-120b.json", 8, "LM head", "25136 x 2880")]
#[case("gpt-oss-120b.json", 2, "collectives", "no cases")]
#[case("gemma-4-26b-a4b.json", 4, "QKV projection", "2560 x 2816")]
#[case("qwen3.6-35b-a3b-fp8.json", 4, "experts", "2048 x 128, FP8")]
#[case("qwen3.6-35b-a3b-fp8.json", 8, "experts", "64 columns are no whole number of blocks of 128")]
#[case("glm-5.3-flash.json", 8, "latent projection", "2048 x 4096, FP8")]
#[case("glm-5.3-flash.json", 8, "gate projection", "264 x 4096, bf16")]
#[case("deepseek-v4-flash.json", 8, "grouped output projection", "1024 x 4096, FP8")]
fn a_kernel_has_the_sizes_of_one_rank(
    #[case] file: &str,
    #[case] ranks: usize,
    #[case] name: &str,
    #[case] phrase: &str,
) {
    let kernels = read(published(file), ranks).kernels.kernels;
    let found = Vec::from_iter(kernels.iter().filter(|one| one.name == name).map(Kernel::details));
    assert!(found.iter().any(|details| details.contains(phrase)), "{found:?}");
}

#[test]
fn a_whole_number_may_have_a_point() {
    let plain = published("deepseek-v4-flash.json");
    let mut pointed = plain.clone();
    pointed["num_hash_layers"] = 3.0.into();
    pointed["rope_scaling"]["original_max_position_embeddings"] = 65536.0.into();
    assert_eq!(read(pointed, 1).kernels.kernels, read(plain, 1).kernels.kernels);
}

#[rstest]
#[case(json!({"model_type": "new"}), "the modules of the model type \"new\" are not known")]
#[case(json!({"hidden_act": "xielu"}), "`hidden_act` \"xielu\"")]
#[case(json!({"intermediate_size": null}), "`intermediate_size` is missing")]
#[case(json!({"intermediate_size": 1 << 24}), "`out_features`")]
#[case(json!({"vocab_size": "many"}), "`vocab_size` is \"many\"")]
#[case(json!({"rope_scaling": {"type": "longrope"}}), "`rope_type` \"longrope\"")]
#[case(json!({"rope_scaling": {"rope_type": "linear", "beta": 1}}), "\"beta\" of `rope_parameters`")]
#[case(json!({"rope_scaling": {"rope_type": "linear", "factor": 0}}), "`factor`")]
#[case(json!({"head_dim": 7}), "7 channels cannot turn")]
#[case(json!({"model_type": "mixtral", "num_local_experts": 1}), "takes 2 of only 1 experts")]
#[case(json!({"model_type": "qwen3_moe", "scoring_func": "tanh"}), "`scoring_func` \"tanh\"")]
fn what_is_not_understood_is_named(#[case] keys: Value, #[case] phrase: &str) {
    let mut config = json!({"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 8,
        "hidden_size": 512, "intermediate_size": 256, "vocab_size": 100});
    crate::segment::merge(&mut config, keys);
    let model = read(config, 1);
    let reasons = Vec::from_iter(model.kernels.kernels.iter().flat_map(|one| &one.not_covered));
    assert!(reasons.iter().any(|why| why.contains(phrase)), "{reasons:?}");
    Catalog::load_with(&[], Some(&model)).unwrap();
}
