//! The planning around sparse attention: its config, its back end, its splits and its memory.

pub(crate) mod backend;
mod config;
mod csa2;
pub mod lowering;
pub(crate) mod page_bytes;
pub(crate) mod schedule;
pub mod split;
