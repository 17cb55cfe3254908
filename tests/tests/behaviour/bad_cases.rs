//! A broken suite gets exit 2 and a message that names the file, the field and the cause.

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
#[case("kv_heads = 0", "prefill-4", "`kv_heads` is 0")]
#[case("kv_heads = 3", "prefill-4", "no multiple")]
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
