//! What `pages` prints for a model with compressed attention. Its pages differ in size by design, so
//! no policy unifies them.

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use kernproof_cases::CompressedCache;

use crate::report::{aligned, say};

/// `in_flight` is the number of scheduled tokens, which a window must keep too.
pub fn print(caches: &[CompressedCache], memory: u64, longest: u64, in_flight: u64) -> Result<()> {
    let pages = |cache: &CompressedCache| match cache.window {
        // A window need not start at the start of a page.
        Some(window) => (window - 1 + in_flight).min(longest).div_ceil(cache.block_size) + 1,
        None => longest.div_ceil(cache.block_size),
    };
    let bytes = |cache: &CompressedCache| {
        pages(cache).saturating_mul(cache.page_bytes).saturating_mul(cache.layers)
    };
    let row = |cache: &CompressedCache| {
        let CompressedCache { layers, row_bytes, block_size, page_bytes, .. } = *cache;
        let numbers = [layers, row_bytes, block_size, page_bytes, pages(cache), bytes(cache)];
        let numbers = numbers.map(|number| HumanCount(number).to_string());
        [cache.name.clone()].into_iter().chain(numbers).collect()
    };
    let headings =
        ["cache", "layers", "row bytes", "block size", "page bytes", "pages", "bytes of a request"];
    say("");
    aligned(headings.map(String::from).into(), caches.iter().map(row))
        .iter()
        .for_each(|line| say(line));

    let total = caches.iter().map(bytes).fold(0, u64::saturating_add);
    ensure!(
        total <= memory,
        "one request needs {} bytes; raise --memory or lower --max-model-len",
        HumanCount(total)
    );
    let tokens = (memory as f64 / total as f64 * longest as f64) as u64;
    say(&format!(
        "\none request takes {} bytes, so at most {} tokens fit",
        HumanCount(total),
        HumanCount(tokens)
    ));
    say(
        "no policy applies: pages of these sizes are packed side by side, and gaps between them are not counted",
    );
    Ok(())
}
