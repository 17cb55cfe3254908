//! Lists of keys with dead entries among them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Tag;
use crate::random::Random;
use crate::shrink::{Change, set_if};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Lists {
    /// -1 follows the live ones.
    #[default]
    Packed,
    /// -1 stands before, among and after them.
    Gaps,
    /// A length ends them, and what follows looks live.
    Counted,
    /// There are also other negative entries, entries past the end, repeats, and lengths out of range.
    Wild,
}

impl Lists {
    /// A wild list becomes one whose dead entries are all -1.
    pub fn lift(self, tag: Tag) -> Change {
        set_if(tag == Tag::WildLists && self == Self::Wild, "lists", "gaps")
    }
}

#[derive(Clone, Copy)]
pub enum Entry {
    Key(usize),
    Negative(i32),
    /// An entry this far past the last valid one.
    Past(usize),
    /// A valid entry that must not be used. It is the first slot, which belongs to no sequence.
    Unused,
}

impl Entry {
    pub fn key(&self) -> Option<usize> {
        if let Self::Key(key) = self { Some(*key) } else { None }
    }

    /// Valid entries are below `limit`.
    pub fn value(&self, limit: usize, of_key: impl Fn(usize) -> usize) -> f64 {
        match *self {
            Self::Key(key) => of_key(key) as f64,
            Self::Negative(value) => value.into(),
            Self::Past(beyond) => (limit + beyond).min(i32::MAX as usize) as f64,
            Self::Unused => 0.0,
        }
    }
}

/// Makes a row of `width` entries, and its length. `keys` gets the most live ones that it may give.
pub fn arrange(
    style: Lists,
    row: usize,
    width: usize,
    random: Random,
    keys: impl Fn(usize) -> Vec<usize>,
) -> (Vec<Entry>, f64) {
    let count = match (style, row % 5) {
        (Lists::Packed, _) | (Lists::Counted, 1) => width,
        (_, 4) => 0,
        (_, 3) => 1,
        _ => (width / 4 + random.below(0, width / 2 + 1)).max(1),
    };
    let keys = keys(count);
    let live = keys.len();
    let dead = width - live;
    let places: Vec<usize> = match (style, row % 5) {
        (Lists::Packed | Lists::Counted, _) => (0..live).collect(),
        // Whole tiles are dead: the first ones, or some in the middle.
        (Lists::Gaps, 0 | 3) => (dead..width).collect(),
        (Lists::Gaps, 2) => (0..live / 2).chain(live / 2 + dead..width).collect(),
        _ => {
            let mut places = sample(random.named("places"), width, live);
            places.sort_unstable();
            places
        }
    };
    let filler = |at: usize| match (style, random.named("dead").below(at, 6)) {
        (Lists::Counted, _) => Entry::Unused,
        (Lists::Wild, 0) => Entry::Negative([-2, i32::MIN][at % 2]),
        (Lists::Wild, 1) => Entry::Past([0, 5, 1 << 31][at % 3]),
        (Lists::Wild, 2) if live > 0 && at.is_multiple_of(16) => Entry::Key(keys[at % live]),
        _ => Entry::Negative(-1),
    };
    let mut entries: Vec<Entry> = (0..width).map(filler).collect();
    places.into_iter().zip(&keys).for_each(|(place, key)| entries[place] = Entry::Key(*key));
    let length = match (style, row % 3) {
        (Lists::Wild, 0 | 1) => (width + 9 * (1 - row % 3)) as f64,
        (Lists::Wild, _) => -3.0,
        _ => live as f64,
    };
    (entries, length)
}

/// Draws `count` different numbers below `limit`, in no order.
pub fn sample(random: Random, limit: usize, count: usize) -> Vec<usize> {
    let mut numbers = Vec::from_iter(0..limit);
    (0..count.min(limit)).for_each(|at| numbers.swap(at, at + random.below(at, limit - at)));
    numbers[..count.min(limit)].to_vec()
}
