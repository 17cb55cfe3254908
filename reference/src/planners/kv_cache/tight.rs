//! The policy `tight`: the page and the blocks with the least share of padding.
//!
//! In a given page, each layer takes the largest block that fits. A page that no layer fills could
//! shrink, so only the least page and those that some block fills exactly need be tried.

use std::collections::BTreeMap;

use super::layer::{Kind, Layer};
use super::{lcm, product};
use crate::Result;
use crate::error::require;
use crate::params::within;

const LARGEST_CAP: u64 = 1 << 20;
/// Shares are compared exactly, which takes the square of this times the layers.
const LARGEST_PAGE: u64 = 1 << 48;
const MOST_STEPS: u64 = 1 << 28;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub cap: u64,
    pub alignment: u64,
}

impl Limits {
    pub fn new(cap: Option<u64>, alignment: Option<u64>) -> Result<Self> {
        let cap = within("max_block_size", cap.unwrap_or(8192), 1..=LARGEST_CAP)?;
        Ok(Self { cap, alignment: within("kernel_block_size", alignment.unwrap_or(16), 1..=cap)? })
    }
}

/// A layer's page grows in up to `most` units, each of `bytes` bytes and `tokens` tokens.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Growth {
    bytes: u64,
    tokens: u64,
    most: u64,
}

impl Growth {
    fn of(at: usize, layer: &Layer, Limits { cap, alignment }: Limits) -> Result<Self> {
        if layer.kind == Kind::Mamba {
            return Ok(Self { bytes: layer.content()?, tokens: layer.block_size, most: 1 });
        }
        let block = layer.block_size;
        let tokens = lcm("a block", block, alignment)?;
        require!(
            tokens <= cap,
            "layer {at}: no multiple of its block of {block} and of {alignment} is at most {cap}"
        );
        Ok(Self {
            bytes: product("a page", &[tokens, layer.token_bytes()?])?,
            tokens,
            most: cap / tokens,
        })
    }

    fn units(&self, page: u64) -> u64 {
        self.most.min(page / self.bytes)
    }
}

/// The best page, and the block of each layer. Of equally good pages, it takes the smallest.
pub(super) fn search(layers: &[Layer], input: &[u64], limits: Limits) -> Result<(u64, Vec<u64>)> {
    let growths = layers
        .iter()
        .enumerate()
        .map(|(at, layer)| Growth::of(at, layer, limits))
        .collect::<Result<Vec<_>>>()?;
    let least =
        growths.iter().map(|growth| growth.bytes).chain(input.iter().copied()).max().unwrap_or(1);
    require!(
        least <= LARGEST_PAGE,
        "a page of {least} bytes is past the limit of 2^48 for `tight`"
    );
    let mut kinds: BTreeMap<Growth, u64> = BTreeMap::new();
    growths.iter().for_each(|growth| *kinds.entry(*growth).or_default() += 1);
    let steps = kinds.keys().map(|growth| growth.most).sum::<u64>() * kinds.len() as u64;
    require!(
        steps <= MOST_STEPS,
        "{} kinds of layer take {steps} steps to search, past the limit of 2^28",
        kinds.len()
    );

    let used = |page: u64| -> u128 {
        kinds
            .iter()
            .map(|(growth, count)| u128::from(count * growth.units(page) * growth.bytes))
            .sum()
    };
    let filled = kinds.keys().flat_map(|growth| {
        (growth.units(least) + 1..=growth.units(LARGEST_PAGE)).map(|units| units * growth.bytes)
    });
    let best =
        filled.chain([least]).map(|page| (page, used(page))).min_by(|(a, used_a), (b, used_b)| {
            (used_b * u128::from(*a)).cmp(&(used_a * u128::from(*b))).then(a.cmp(b))
        });
    let page = best.map_or(least, |best| best.0);
    Ok((page, growths.iter().map(|growth| growth.units(page) * growth.tokens).collect()))
}
