//! `verify` holds an exported folder to what `export` wrote.

use std::path::PathBuf;

use kernproof_reference::DType::BF16;
use kernproof_tests::{File, Finished, Run, kernproof};
use rstest::rstest;

use crate::Scratch;
use crate::commands::small_attention;

/// Exports three cases, and adds right outputs to each file.
fn exported() -> (Scratch, Vec<PathBuf>) {
    let scratch = Scratch::new();
    let ids = [3, 4, 5].map(|tokens| format!("attention/2q1kv-d8/prefill-{tokens}/bf16/normal"));
    kernproof!("export", "--seed=3", "-o", scratch.path("")).args(&ids).finish().expect(0, &[]);
    let files = ids.map(|id| scratch.path(&format!("{}.safetensors", id.replace('/', "__"))));
    files.iter().for_each(compute);
    assert_eq!(scratch.path("").read_dir().unwrap().count(), files.len());
    (scratch, files.into())
}

fn compute(file: &PathBuf) {
    kernproof!("eval", file, "-o", file).finish().expect(0, &[]);
}

fn verify(scratch: &Scratch) -> Finished {
    kernproof!("verify", scratch.path("")).finish()
}

#[test]
fn missing_files_are_named() {
    let (scratch, files) = exported();
    verify(&scratch).expect(0, &["3 pass"]);
    files[1..].iter().for_each(|file| std::fs::remove_file(file).unwrap());
    verify(&scratch).expect(2, &["of the 3 files", "2 are missing", "prefill-4__", "prefill-5__"]);
    kernproof!("verify", files[0]).finish().expect(0, &["1 pass"]);
}

#[rstest]
#[case::stamped(true, "inputs or parameters have changed since export")]
#[case::of_the_first_release(false, "`in.v` has changed since export")]
fn changed_inputs_are_refused(#[case] is_stamped: bool, #[case] phrase: &str) {
    let (scratch, files) = exported();
    for path in files.iter().filter(|_| !is_stamped) {
        let mut file = File::read(path);
        file.metadata.remove("export").unwrap();
        file.write(path);
    }
    verify(&scratch).expect(0, &["3 pass"]);

    File::read(&files[1]).with("in.v", BF16, &[4, 1, 8], &[0.0]).write(&files[1]);
    compute(&files[1]);
    verify(&scratch).expect(2, &["prefill-4__", phrase, "2 pass"]);
}

#[test]
fn changed_parameters_are_refused_but_not_their_spelling() {
    let (scratch, files) = exported();
    let edit = |from: &str, to: &str| {
        let file = File::read(&files[0]);
        let case = file.metadata["case"].replace(from, to);
        assert_ne!(case, file.metadata["case"]);
        file.meta("case", case).write(&files[0]);
    };
    edit(r#""softcap":0.0"#, r#""softcap": 0"#);
    verify(&scratch).expect(0, &["3 pass"]);
    edit(r#""causal":true"#, r#""causal":false"#);
    verify(&scratch).expect(2, &["changed since export"]);
}

#[test]
fn a_file_with_nothing_to_judge_is_no_pass() {
    let scratch = Scratch::new();
    let empty = small_attention().with("in.q", BF16, &[0, 1, 1], &[0.0]);
    empty.with("out.out", BF16, &[0, 1, 1], &[0.0]).write(&scratch.path("a.safetensors"));
    verify(&scratch).expect(2, &["nothing was judged", "0 pass"]);
}

#[rstest]
#[case("params", Some("under `case`"))]
#[case("precision", Some("under `declare`"))]
#[case("softcap", Some("the `params` of `case`"))]
#[case("accumulator", Some("the `precision` of `declare`"))]
#[case("declared", Some("did you mean `declare`"))]
#[case("format", None)]
fn metadata_that_is_ignored_is_named(#[case] key: &str, #[case] hint: Option<&str>) {
    let scratch = Scratch::new();
    let file = small_attention().with("out.out", BF16, &[2, 1, 1], &[0.0, 1.0]);
    file.meta(key, "{}").write(&scratch.path("a.safetensors"));
    let run = verify(&scratch).expect(0, hint.as_slice());
    assert_eq!(run.stderr.contains(&format!("key `{key}` is ignored")), hint.is_some());
}
