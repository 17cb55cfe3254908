//! A broken suite gets exit 2 and a message that names the file, the field and the cause.

use kernproof_cases::Catalog;
use kernproof_tests::{Run, kernproof};
use rstest::rstest;

use crate::Scratch;

fn refused(content: impl AsRef<[u8]>, phrase: &str) {
    let scratch = Scratch::new();
    let suite = scratch.file("mine.toml", content);
    let mut command = kernproof!("run", "attention/mine", "--backend=cpu", "--cases", suite);
    command.finish().expect(2, &["mine.toml", phrase]);
}

#[rstest]
#[case("", "version = 1")]
#[case("version = 2\nnew_key = 1", "this kernproof reads 1")]
#[case("version = 1\n[[cases]\n", "mine.toml:2")]
#[case("version = 1\n[[case]]\nids = []", "did you mean `cases`?")]
#[case("version = 1\n[[cases]]\ntier = 'smok'\nids = []", "did you mean `smoke`?")]
#[case("version = 1\n[[cases]]\n", "missing field `ids`")]
#[case("version = 1\n[[cases]]\nids = ['attention/llama3-8b']", "operation/geometry/shape")]
#[case(
    "version = 1\n[[cases]]\nids = ['attention/lama3-8b/mixed/normal']",
    "did you mean `llama3-8b`?"
)]
#[case("version = 1\n[[cases]]\nids = ['attention/llama3-8b/mixed/{bf16/normal']", "not closed")]
#[case("version = 1\n[geometry.'a/b']\n", "only letters")]
#[case("version = 1\n[space]\ncast = []", "only a built-in suite")]
fn a_bad_file_is_refused(#[case] content: &str, #[case] phrase: &str) {
    refused(content, phrase);
}

#[rstest]
#[case(
    "head_sise = 64",
    "prefill-4",
    "mine.toml:2: [geometry.mine]: unknown key `head_sise`; did you mean `head_size`?"
)]
#[case("params.casual = true", "prefill-4", "did you mean `causal`?")]
#[case("params.scale = nan", "prefill-4", "`scale` is NaN")]
#[case("params.window_left = -5", "prefill-4", "`window_left` is -5")]
#[case("q_heads = -1", "prefill-4", "`q_heads`")]
#[case(
    "sinks = 'per-head'",
    "prefill-4",
    "`sinks`: unknown value `per-head`; did you mean `per_head`?"
)]
#[case("routing = 'all'", "prefill-4", "`routing`: unknown value")]
#[case("kv_heads = 0", "prefill-4", "`kv_heads` is 0")]
#[case("kv_heads = 3", "prefill-4", "not a multiple")]
#[case("dtype = 'i32'", "prefill-4", "`q` has type i32")]
#[case("steps = [{ op = 'kv_cache_write' }]", "prefill-4", "does not include attention")]
#[case("", "prefill-4/write", "needs a `page_size`")]
#[case("", "prefill-0", "no query tokens")]
#[case("", "prefill-99999999999", "past the limit")]
#[case("q_heads = 4096\nhead_size = 4096", "prefill-4000", "past the limit of 8 GiB")]
#[case(
    "q_heads = 60000\nkv_heads = 60000",
    "decode-60000x1",
    "times `kv_heads` are past the limit"
)]
#[case("", "decode-60000x200/paged65536", "past the limit")]
fn a_bad_case_is_refused(#[case] settings: &str, #[case] shape: &str, #[case] phrase: &str) {
    let cases = format!("[[cases]]\nids = ['attention/mine/{shape}/normal']");
    refused(format!("version = 1\n[geometry.mine]\n{settings}\n{cases}"), phrase);
}

#[test]
fn a_file_that_is_not_text_or_is_huge_is_refused() {
    refused(b"# caf\xE9", "not UTF-8");
    refused(vec![b'#'; 2 << 20], "past the limit of 1 MiB");
}

/// Building any of these would take gigabytes, and then succeed or fail with another message.
#[rstest]
#[case(
    "attention/64q1kv-d128/chunk-32769of1/bf16/non-causal/normal",
    "for `out`, past the limit of 2^28"
)]
#[case("attention/8q8kv-d128/decode-2100000/bf16/normal", "take 8601604096 bytes or more")]
#[case("attention/8q1kv-d128/prefill-47000/bf16/non-causal/normal", "`judged_tokens`")]
#[case("indexer_logits/latent-1h/prefill-16400/normal", "for `logits`, past the limit of 2^28")]
#[case(
    "fp8_block_gemm/n16384-k16384/tokens-16385/bf16/w8a8/normal",
    "for `y`, past the limit of 2^28"
)]
#[case("fused_moe/e256-top8-h7168-n1024/tokens-4096/bf16/unquantized/normal", "limit of 8 GiB")]
#[case("turboquant_attention/64q1kv-d128/prefill-30000/bf16/k8v4/normal", "`judged_tokens`")]
#[case(
    "sparse_attention/deepseek-v32/prefill-4100/bf16/whole/normal",
    "for `out`, past the limit of 2^28"
)]
fn a_case_past_a_limit_is_refused_before_it_is_built(#[case] id: &str, #[case] phrase: &str) {
    let refusal = Catalog::load(&[]).unwrap().unlisted(id).unwrap().build(0).err().unwrap();
    assert!(format!("{refusal:#}").contains(phrase), "{refusal:#}");
}

#[test]
fn too_many_cases_are_refused_before_any_is_looked_up() {
    let digits = "{0,1,2,3,4,5,6,7,8,9}".repeat(5);
    let ids = format!("ids = ['no-such-op/a{digits}', 'no-such-op/b']");
    refused(
        format!("version = 1\n[[cases]]\n{ids}"),
        "mine.toml:3: past the limit of 100000 cases",
    );
}

fn warnings(arguments: &[&str]) -> Vec<String> {
    let listed = kernproof!("list").args(arguments).finish().expect(0, &[]);
    listed.stderr.lines().map(str::to_owned).collect()
}

#[rstest]
#[case(
    "fused_moe/e5-top2-h256-n128/tokens-9/bf16/unquantized/alibi/paged16/softcap=30/normal",
    &["`alibi`", "`page_size`", "`softcap`"]
)]
#[case("softmax_pool/glm-53-flash/prefill-9/bf16/eps=0.1/normal", &["`eps`; did you mean `norm_eps`?"])]
#[case("attention/llama3-8b/prefill-9/bf16/then/parts3/normal", &["`parts`"])]
#[case("sparse_attention/latent-8h/prefill-9/bf16/kv-e4m3/normal", &["`k_scale`", "`v_scale`"])]
#[case("select_kernel/linear/sm90/f16/valid", &["`dtype`"])]
// A geometry or a variant that serves several operations is no mistake.
#[case("topk/deepseek-v4-flash-csa/prefill-9/normal", &[])]
#[case("fused_moe/qwen36-35b-a3b-moe/tokens-3/bf16/fp8-w8a8/normal", &[])]
#[case("attention/inkling-global/prefill-9/bf16/paged16/eps=0.1/layer/normal", &[])]
fn each_key_that_no_step_reads_is_named(#[case] id: &str, #[case] keys: &[&str]) {
    let warnings = warnings(&[id]);
    assert_eq!(warnings.len(), keys.len(), "{warnings:?}");
    for (warning, key) in warnings.iter().zip(keys) {
        assert!(
            warning.starts_with(&format!("warning: case {id}: no step reads {key}")),
            "{warning}"
        );
    }
}

#[test]
fn the_built_in_suites_give_no_warning_unless_a_set_changes_nothing() {
    assert_eq!(warnings(&["--tier=stress"]), [""; 0]);
    assert_eq!(warnings(&["--set=head_size=96"]), [""; 0]);
    assert_eq!(
        warnings(&["softmax_pool", "--set=eps=0.1"]),
        ["warning: --set eps=0.1 has no effect on softmax_pool; did you mean `norm_eps`?"]
    );
}

#[test]
fn a_users_key_is_named_only_if_none_of_its_cases_reads_it() {
    let scratch = Scratch::new();
    let suite = scratch.file(
        "mine.toml",
        "version = 1\n[geometry.mine]\nindex_heads = 2\nparams = { ratio = 4, eps = 0.1 }\n\
         [[cases]]\nids = ['softmax_pool/mine/prefill-{8,9}/normal', 'indexer_logits/mine/prefill-8/normal']",
    );
    let warnings = warnings(&["softmax_pool/mine", "--cases", suite.to_str().unwrap()]);
    let ending = "mine.toml:6: case softmax_pool/mine/prefill-8/normal and 1 more: \
                  no step reads `eps`; did you mean `norm_eps`?";
    assert!(matches!(&warnings[..], [only] if only.ends_with(ending)), "{warnings:?}");
}

#[rstest]
#[case::changed("[geometry.llama3-8b]\nhead_size = 8", true)]
#[case::listed_again("", false)]
fn a_case_that_replaces_a_built_in_one_is_pointed_out(
    #[case] geometry: &str,
    #[case] is_replaced: bool,
) {
    let scratch = Scratch::new();
    let id = "attention/llama3-8b/mixed-short/f16/deep";
    let suite =
        scratch.file("mine.toml", format!("version = 1\n{geometry}\n[[cases]]\nids = ['{id}']"));
    let listed = kernproof!("list", id, "--cases", suite).finish().expect(0, &[]);
    assert_eq!(listed.stderr.contains("takes its place"), is_replaced, "{}", listed.stderr);
}
