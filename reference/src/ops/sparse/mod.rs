//! Sparse latent attention: an indexer scores the keys, top-k keeps the best, and attention runs over
//! that list. Some models first pool neighbouring tokens.

pub mod attention;
pub mod cache;
pub mod indexer;
mod indexer_confusions;
pub mod kpool_expand;
pub mod kpool_select;
mod logits;
pub mod pool;
mod pooling;
mod probes;
pub mod slots;
pub mod topk;

/// The most entries in one list of keys.
const MAX_LIST: usize = 1 << 24;
