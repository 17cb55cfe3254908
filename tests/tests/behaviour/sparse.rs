//! Selections, streams, layers and graphs of the sparse family.

use kernproof_cases::{Catalog, Instance, Tier};
use kernproof_reference::call::Graph;
use kernproof_reference::{DType, Scope};
use kernproof_tests::{File, Run, kernproof};
use rstest::rstest;
use serde_json::json;

use crate::{Scratch, build, run_model};

#[rstest]
#[case("topk/deepseek-v32/decode-8192/normal", "miss-best", "which ranks number 1 ")]
#[case("topk/deepseek-v32/decode-8192/close", "miss-best", "leaves out key 8191")]
#[case("indexer_topk/glm-52/decode-3000/normal", "miss-best", "which ranks number 1 ")]
#[case("topk/deepseek-v32/decode-8192/tied", "repeat-one", " twice")]
#[case("topk/deepseek-v32/decode-8192/normal", "values-reversed", "its logit is")]
#[case("topk/latent-1h/varlen/live-first/normal", "reversed", "has -1 before a chosen key")]
#[case(
    "topk/deepseek-v32/around-2048/paged64/padded-rows/ladder",
    "width-as-stride",
    "odd-strides"
)]
#[case(
    "sparse_attention/deepseek-v32/decode-3000/bf16/v32-fp8/whole/normal",
    "cpu,miss-best",
    "in the step topk"
)]
fn a_wrong_selection_fails(#[case] id: &str, #[case] quirk: &str, #[case] phrase: &str) {
    run_model(id, quirk, "{}").expect(1, &[phrase]);
}

#[rstest]
#[case("topk/deepseek-v32/around-2048/tied")]
#[case("sparse_attention/latent-16h/around-100/bf16/whole/normal")]
fn any_order_of_a_selection_passes(#[case] id: &str) {
    run_model(id, "reversed", "{}").expect(0, &["1 pass"]);
}

/// Four pools of two with rising scores, and a tail of one.
#[rstest]
#[case(&[4., 5., 6., 7., 8.], "1 pass")]
#[case(&[7., 4., 6., 5., 8.], "1 pass")]
#[case(&[2., 3., 6., 7., 8.], "leaves out pool 2")]
#[case(&[3., 4., 6., 7., 8.], "each token of pool 1")]
#[case(&[6., 7., 6., 7., 8.], "each token of pool 3")]
#[case(&[4., 5., 6., 7., -1.], "it should hold 8")]
fn pools_are_judged_by_value_and_the_tail_exactly(#[case] row: &[f64], #[case] phrase: &str) {
    let scratch = Scratch::new();
    File::new(json!({"op": "kpool_select", "params": {"pool": 2, "topk": 4}}))
        .with("in.q", DType::F32, &[1, 1, 1], &[1.0])
        .with("in.weights", DType::F32, &[1, 1], &[1.0])
        .with("in.k", DType::F32, &[9, 1], &[1., 1., 2., 2., 3., 3., 4., 4., 0.])
        .with("in.seq_lens", DType::I32, &[1], &[9.0])
        .with("out.indices", DType::I64, &[1, 5], row)
        .write(&scratch.path("row.safetensors"));
    kernproof!("verify", scratch.path("row.safetensors"))
        .finish()
        .expect(i32::from(phrase != "1 pass"), &[phrase]);
}

#[rstest]
fn a_stream_gives_the_rows_of_the_whole_for_any_cut(
    #[values("deepseek-v4-flash-csa", "glm-53-flash")] geometry: &str,
    #[values(1, 2, 3, 5, 9, 30)] longest: u64,
) {
    let id =
        format!("softmax_pool/{geometry}/prefill-41/bf16/index-keys/stream{longest}/nan/normal");
    let case = Catalog::load(&[]).unwrap().select(&[id], Tier::Smoke).unwrap().remove(0);
    let rows = |Instance { mut memory, calls }| -> Vec<f64> {
        let step = |call: kernproof_reference::call::Call| {
            let expected = call.expect(&memory, &Scope::default()).unwrap();
            call.store(&expected, &mut memory).unwrap();
            Vec::from_iter(expected[0].elements.iter().map(|element| element.value))
        };
        calls.into_iter().flat_map(step).collect()
    };
    let whole = rows(kernproof_cases::Tag::Streamed.lifted(&case).build(0).unwrap());
    assert_eq!(whole.len(), 10 * 128);
    assert_eq!(rows(case.build(0).unwrap()), whole);
}

#[test]
fn a_layer_hands_the_selection_on_to_attention() {
    let Instance { calls, .. } =
        build("sparse_attention/glm-53-flash/decode-90/bf16/glm-fp8/compact/whole/normal");
    let steps: Vec<&str> = calls.iter().map(|call| call.op.as_str()).collect();
    assert_eq!(
        steps,
        [
            "softmax_pool",
            "mla_cache_encode",
            "indexer_logits_paged",
            "topk",
            "kpool_expand",
            "sparse_attention"
        ]
    );
    let links = [
        (1, "cache", "cache"),
        (2, "logits", "logits"),
        (3, "indices", "pool_ids"),
        (4, "indices", "indices"),
        (4, "counts", "lengths"),
    ];
    for (step, output, input) in links {
        assert_eq!(calls[step].outputs[output], calls[step + 1].inputs[input]);
    }
    assert_eq!(calls[0].outputs["out"].buffer, calls[1].inputs["rows"].buffer);
}

#[test]
fn a_graph_is_captured_on_short_sequences_and_replayed_on_others() {
    let Instance { memory, calls } =
        build("indexer_logits_paged/glm-52/decode-3from500/replay2/normal");
    let graphs: Vec<_> = calls.iter().map(|call| call.graph.unwrap()).collect();
    assert_eq!(graphs, [Graph::Capture(0), Graph::Replay(0), Graph::Replay(0)]);
    let read =
        |round: usize, name: &str| memory.tensor(&calls[round].inputs[name]).unwrap().to_vec();
    assert_eq!((read(0, "lengths"), read(1, "lengths")), (vec![1.0; 3], vec![500.0, 501.0, 502.0]));
    assert_eq!((read(2, "lengths")[1], read(2, "row_request")[1]), (0.0, -1.0));
}

#[rstest]
#[case(
    "sparse_attention/latent-4h/decode-9/bf16/glm-fp8/normal",
    "rows of glm_fp8 have 512 channels"
)]
#[case("topk/llama3-8b/decode-9/normal", "parameter `k` is missing")]
#[case("topk/latent-4h/decode-9/k=-3/normal", "`params.k`: invalid value: integer `-3`")]
#[case(
    "kpool_select/glm-53-flash/decode-9/topk=7/normal",
    "`topk` is 7, not a multiple of `pool` 4"
)]
#[case(
    "kpool_expand/glm-53-flash/decode-9/width2050/normal",
    "`width` is 2050; the limits are 2051"
)]
#[case("mla_cache_encode/v4-fp8/prefill-9/amax/normal", "the scales of v4_fp8 are powers of two")]
#[case(
    "index_to_slot/latent-4h/decode-900/paged16/stride2000000000/normal",
    "past the range of i32"
)]
#[case(
    "split_plan/heads1/1x1/decode_row_capacity=0/valid",
    "a case that expects this sets `refused`"
)]
#[case("split_plan/heads1/1x1/refused", "accepts the parameters")]
fn a_bad_case_is_refused_by_name(#[case] id: &str, #[case] phrase: &str) {
    kernproof!("run", id, "--backend", "cpu").finish().expect(2, &[phrase]);
}

/// A worker in the shell, which gives one answer to every question.
#[rstest]
#[case("256x2176/valid", r#"{"chunk_size": 12, "num_chunks": 182.0, "more": 1}"#, 0, "1 pass")]
#[case(
    "257x2176/valid",
    r#"{"chunk_size": 12, "num_chunks": 3}"#,
    1,
    "`chunk_size` is 12; expected 1024"
)]
#[case("257x2176/valid", r#"{"chunk_size": 1024}"#, 1, "`num_chunks` is missing")]
#[case("1x1/valid", r#"{"error": "no"}"#, 1, "it refuses a valid call")]
#[case("1x1/decode_row_capacity=0/refused", r#"{"error": "no"}"#, 0, "1 pass")]
#[case("1x1/decode_row_capacity=0/refused", "{}", 1, "it accepts what must be refused")]
#[case("1x1/valid", "null", 1, "the reply has no `result`")]
fn an_outside_planner_is_judged(
    #[case] case: &str,
    #[case] result: &str,
    #[case] code: i32,
    #[case] phrase: &str,
) {
    let run = crate::run(&[&format!("split_plan/heads32/{case}")], &crate::planner(result))
        .report()
        .expect(code, &[phrase]);
    assert!(run.records[0].get("own_planner").is_none());
}

#[test]
fn a_built_in_back_end_says_that_no_kernel_planned() {
    let run = crate::run(&["split_plan/heads32/25*"], "cpu")
        .report()
        .expect(0, &["2 cases without tensors"]);
    assert_eq!(run.records[0]["own_planner"], true);
}

#[rstest]
#[case(json!({"model_type": "glm5_next", "index_topk": 2048}), "`index_kpool` is missing")]
#[case(json!({"model_type": "deepseek_v4", "text_config": {"index_n_heads": 64}}), "`text_config.index_head_dim` is missing")]
#[case(json!({"model_type": "deepseek_v32", "index_n_heads": "64"}), "`index_n_heads`: invalid type")]
fn a_sparse_config_is_refused_by_the_name_of_its_key(
    #[case] mut config: serde_json::Value,
    #[case] phrase: &str,
) {
    let keys =
        if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
    keys["num_hidden_layers"] = 2.into();
    let scratch = Scratch::new();
    kernproof!("list", "--model", scratch.file("config.json", config.to_string()))
        .finish()
        .expect(2, &["config.json", phrase]);
}

#[rstest]
#[case(json!({"model_type": "deepseek_v3"}), "model-deepseek_v3-tp2-mla: 4 heads on latent rows of 576/512, scale 0.072169")]
#[case(json!({"model_type": "glm_moe_dsa", "index_n_heads": 8, "index_head_dim": 128, "index_topk": 64}), "top 64 by an indexer of 8 x 128")]
fn a_latent_model_gives_cases_that_pass(
    #[case] mut config: serde_json::Value,
    #[case] phrase: &str,
) {
    let common = json!({"num_hidden_layers": 2, "num_attention_heads": 8, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128});
    config.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
    let scratch = Scratch::new();
    let path = scratch.file("config.json", config.to_string());
    kernproof!("run", "--model", path, "--tp", "2", "--backend", "cpu", "--deny-unsupported")
        .finish()
        .expect(0, &[phrase]);
}
