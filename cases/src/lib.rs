//! Suites as TOML, case ids, and the inputs that an id stands for.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

mod build;
mod case;
mod catalog;
mod cost;
mod design;
mod filter;
mod layout;
mod model;
mod paging;
mod pattern;
mod presets;
mod random;
mod schema;
mod segment;
mod select;
mod settings;
mod shrink;
mod space;
mod suite;
mod tags;
mod tuned;
mod work;

pub use build::Instance;
pub use case::Case;
pub use catalog::{Catalog, Workload};
pub use filter::Filter;
pub use model::{Caches, Model};
pub use schema::suite_schema;
pub use segment::Override;
pub use space::Space;
pub use suite::{Source, Tier, decode_text};
pub use tags::Tag;
pub use tuned::ExpertLayer;
pub use work::Work;

/// With the id and the seed, this fixes a case's inputs bit for bit. Raise it when they change.
pub const GENERATOR_VERSION: u32 = 1;
