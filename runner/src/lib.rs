//! The `kernproof` command. Its interface is the command line; this library exists so that the
//! workspace's tests can build the same binary, and its chores can describe the reports.

mod case_runner;
mod cli;
mod commands;
mod export_stamp;
mod files;
mod fitting;
#[cfg(target_os = "linux")]
mod headless;
mod hub;
mod neighbours;
mod probing;
mod python;
mod repeat;
mod report;
mod reproducer;
mod sequence;
mod tensor_file;
mod worker;

#[doc(hidden)]
pub use {
    cli::main,
    files::AtomicFile,
    report::{Record, Summary},
    worker::serve,
};
