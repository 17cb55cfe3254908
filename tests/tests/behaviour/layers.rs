//! What `docs/development.md` says that each folder must not know.

use std::path::{Path, PathBuf};

use kernproof_reference::Operation;
use rstest::rstest;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn files_in(path: &Path) -> Vec<PathBuf> {
    if path.is_file() {
        return vec![path.to_owned()];
    }
    std::fs::read_dir(path).unwrap().flat_map(|entry| files_in(&entry.unwrap().path())).collect()
}

/// The source files of a folder that hold one of these texts, outside their comments and tests.
fn files_with(folder: &str, texts: &[impl AsRef<str>]) -> Vec<String> {
    let folder = root().join(folder);
    let files = files_in(&folder);
    assert!(!files.is_empty());
    let has_text = |file: &&PathBuf| {
        let source = std::fs::read_to_string(file).unwrap();
        let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
        lines.any(|line| texts.iter().any(|text| line.contains(text.as_ref())))
    };
    let is_source = |file: &&PathBuf| file.extension().is_some_and(|end| end == "rs");
    let found = files.iter().filter(is_source).filter(|file| !file.ends_with("tests.rs"));
    let name = |file: &PathBuf| file.strip_prefix(&folder).unwrap().display().to_string();
    let mut names = Vec::from_iter(found.filter(has_text).map(name));
    names.sort();
    names
}

#[rstest]
#[case("reference", &[])]
#[case("judge", &["reference"])]
#[case("cases", &["reference"])]
#[case("gpu", &["reference"])]
#[case("suite", &["cases", "judge", "reference"])]
#[case("golden", &["cases", "reference"])]
fn a_crate_depends_only_on_the_layers_below_it(#[case] folder: &str, #[case] below: &[&str]) {
    let manifest = std::fs::read_to_string(root().join(folder).join("Cargo.toml")).unwrap();
    let ours = manifest.lines().filter_map(|line| line.strip_prefix("kernproof-"));
    assert_eq!(Vec::from_iter(ours.map(|rest| rest.split(['.', ' ']).next().unwrap())), below);
}

#[test]
fn the_reference_reads_files_in_one_place() {
    assert_eq!(files_with("reference/src", &["fs::", "File::open"]), ["tuned_files.rs"]);
}

#[test]
fn the_kernels_never_see_results_or_budgets() {
    let texts = ["Expected", "Approx,", "Approx}", "Approx;", "Scope", "::expect("];
    assert_eq!(files_with("gpu/src", &texts), [""; 0]);
}

#[test]
fn only_three_commands_know_an_operation() {
    let mut texts = Vec::from_iter(Operation::all().iter().map(|op| format!("\"{}\"", op.name())));
    texts.extend(["reference::ops".into(), "reference::planners".into()]);
    let commands = ["commands/moe_config.rs", "commands/pages.rs", "commands/tune.rs"];
    assert_eq!(files_with("runner/src", &texts), commands);
    assert_eq!(files_with("judge/src", &texts), [""; 0]);
}

#[test]
fn unsafe_code_stays_at_the_gpu_boundary() {
    for folder in ["reference", "judge", "cases", "suite", "golden", "runner", "mutants", "xtask"] {
        assert_eq!(files_with(&format!("{folder}/src"), &["unsafe_code"]), [""; 0], "{folder}");
    }
    let files = files_with("gpu/src", &["unsafe_code"]);
    assert!(files.iter().all(|file| file.starts_with("cuda/") || file.starts_with("wgpu/")));
}

#[test]
fn a_page_of_the_manual_describes_each_operation() {
    let pages = ["operations", "sparse", "pages", "weights", "fp8-moe", "linear-attention"];
    let read = |page| std::fs::read_to_string(root().join(format!("docs/{page}.md"))).unwrap();
    let manual = pages.map(read).concat();
    for op in Operation::all() {
        assert!(manual.contains(&format!("`{}`", op.name())), "{}", op.name());
    }
}
