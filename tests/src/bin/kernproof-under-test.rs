//! The `kernproof` binary again: Cargo builds only a package's own binaries for its tests.

fn main() -> std::process::ExitCode {
    kernproof::main()
}
