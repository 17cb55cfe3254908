fn main() {
    // `include_dir!` does not notice added files.
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed=configs");
    println!("cargo::rerun-if-changed=shaders");
}
