//! The `kernproof` command. Its interface is the command line; this library exists so that the
//! workspace's tests can build the same binary, and its chores can describe the reports and
//! judge mutants.

mod cli;
mod commands;
mod diagnosis;
mod files;
mod python;
mod repeat;
mod report;
mod reproducer;
mod tensor_file;
mod trial;
mod verdict;
mod worker;

#[doc(hidden)]
pub use {
    cli::main,
    files::AtomicFile,
    report::{Record, Summary},
    verdict::{Aftermath, Evidence},
    worker::serve,
};
