//! Measures the arithmetic of the sparse kernels.

pub(super) mod attention;
pub(super) mod indexer;
