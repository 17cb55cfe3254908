//! Suites as TOML, case ids, and the inputs that an id stands for.
//!
//! The segments of an id add up to a table of keys, the case's `Description`. A few keys are
//! `Common` to all cases. Every other key is a knob of some operation's `Recipe`, which also builds
//! that operation's inputs. The recipes are in `ops`, and nothing outside it knows an operation,
//! apart from `released` and the importers of model configs and tuned configs.
//!
//! Internal to the `kernproof` binary: this API may change in any release.

mod batch;
mod builder;
mod case;
mod catalog;
mod common;
mod cost;
mod description;
mod filter;
mod footprint;
mod instance;
#[cfg(test)]
mod knob_docs;
mod knobs;
mod layout;
mod model;
mod ops;
mod overrides;
mod paging;
mod pattern;
mod random;
mod recipe;
mod released;
mod schema;
mod segment;
mod select;
mod shrink;
mod space;
mod special;
mod step;
mod suite;
mod tags;
mod text;
mod tuned;
mod unread;
mod values;
mod work;
mod workload;

pub use case::Case;
pub use catalog::Catalog;
pub use filter::Filter;
pub use instance::Instance;
pub use model::{Caches, CompressedCache, Kernel, KernelList, Model};
pub use overrides::Override;
pub use released::is_released_operation;
pub use schema::suite_schema;
pub use space::{Ask, Space};
pub use special::NanRequest;
pub use suite::{Source, Tier};
pub use tags::Tag;
pub use text::decode_text;
pub use tuned::ExpertLayer;
pub use unread::UnreadKey;
pub use work::Work;
pub use workload::Workload;

/// With the id and the seed, this fixes a case's inputs bit for bit. Raise it when they change.
pub const GENERATOR_VERSION: u32 = 1;
