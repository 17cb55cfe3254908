//! The cases of linear attention. A sequence with more keys than queries continues from a state.

pub mod conv;
pub mod delta;
mod heads;
pub mod layer;
pub mod scan;
mod states;
