//! The reference is pure. Only `tuned_files.rs` may reach outside the process.

use std::path::{Path, PathBuf};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn one_module_reads_files() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let reaches_outside = |path: &PathBuf| {
        let text = std::fs::read_to_string(path).unwrap();
        let modules = ["std::fs", "std::path", "std::io", "std::env", "std::net", "std::process"];
        modules.iter().any(|module| text.contains(module)) || text.contains("tuned_files::")
    };
    let found = Vec::from_iter(sources(&root).into_iter().filter(reaches_outside));
    assert_eq!(found, [root.join("tuned_files.rs")]);
}
