//! Linear attention: the layers that carry a state from token to token, in place of a cache.

mod budget;
mod confusions;
pub mod conv;
pub mod delta;
mod head;
mod probes;
pub mod recurrence;
pub mod scan;
pub mod states;
#[cfg(test)]
mod tests;
