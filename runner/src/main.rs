fn main() -> std::process::ExitCode {
    kernproof::main()
}
