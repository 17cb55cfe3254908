//! Suites as TOML, case ids, and the inputs that an id stands for.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

mod build;
mod catalog;
mod design;
mod filter;
mod layout;
mod paging;
mod pattern;
mod random;
mod settings;
mod suite;

pub use build::Instance;
pub use catalog::{Case, Catalog, Workload};
pub use suite::Tier;

/// With the id and the seed, this fixes a case's inputs bit for bit. Raise it when they change.
pub const GENERATOR_VERSION: u32 = 1;
