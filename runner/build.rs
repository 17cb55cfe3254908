use std::path::Path;

fn main() {
    // `python` is a link, which `cargo package` follows. Git on Windows may not have made it one.
    let package = if Path::new("python").is_dir() { "python" } else { "../python/kernproof" };
    println!("cargo::rustc-env=PYTHON_PACKAGE={package}");
    // `include_dir!` does not notice added files.
    println!("cargo::rerun-if-changed={package}");
}
