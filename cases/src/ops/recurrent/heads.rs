//! The sizes, the keys and the decays that the delta rule and the scan share.

use anyhow::{Result, ensure};
use kernproof_reference::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::states::{Kept, States};
use crate::batch::{Packing, Place};
use crate::builder::{InputBuilder, Name};
use crate::common::{Common, Design};
use crate::cost::Cost;
use crate::footprint::{Footprint, product};
use crate::knobs::MAX_WIDTH;
use crate::random::Random;
use crate::shrink::{Change, any_or_aligned};
use crate::step::Step;
use crate::values::{fill_with, one_or_two};

/// The γ of a token that wipes the state.
pub const RESET: f64 = -30.0;
/// A tight case halves its state at times. In a longer one, the oldest values would underflow f16.
const LONGEST_TIGHT: usize = 160;

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Heads {
    /// Hk, or the groups of the scan.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub key_heads: usize,
    /// Hv, or the heads of the scan: a multiple of `key_heads`.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub value_heads: usize,
    /// The channels of a key, Dk. For the scan it is the state size, Ds.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub key_size: usize,
    /// The channels of a value, Dv. For the scan it is the head size, P.
    #[schemars(range(min = 1, max = MAX_WIDTH))]
    pub value_size: usize,
    /// About the mean of -γ. Each head has a rate of its own.
    pub decay: f64,
    /// About 3% of the tokens wipe the state.
    pub resets: bool,
    /// The size of a part that all queries and keys of a head share. At 3 their cosine is 0.9.
    pub alignment: f64,
    /// Each sequence repeats its first token, so all tokens round alike.
    pub repeated: bool,
    #[serde(flatten)]
    pub states: States,
}

impl Default for Heads {
    fn default() -> Self {
        Self {
            key_heads: 1,
            value_heads: 1,
            key_size: 128,
            value_size: 128,
            decay: 0.05,
            resets: false,
            alignment: 0.0,
            repeated: false,
            states: States::default(),
        }
    }
}

/// The random streams of a call's tokens.
pub struct Draws {
    packing: Packing,
    random: Random,
    is_repeated: bool,
}

impl Draws {
    pub fn tokens(&self) -> usize {
        self.packing.tokens()
    }

    /// The place of a row of a tensor with this number of heads, and its stream under this name.
    pub fn of_row(&self, name: &str, row: usize, heads: usize) -> (Place, Random) {
        let place = self.packing.place(row, heads);
        let token = if self.is_repeated { 0 } else { place.token };
        (place, self.random.named(name).at(place.sequence).at(token).at(place.head))
    }

    /// A head's own factor, from 1/2 to 2.
    pub fn rate_of(&self, head: usize) -> f64 {
        libm::exp2(2.0 * self.random.named("rates").uniform(head) - 1.0)
    }
}

/// Draws a positive number with the mean 1.
pub fn exponential(random: Random, index: usize) -> f64 {
    -libm::log(1.0 - random.uniform(index))
}

pub fn is_reset(random: Random) -> bool {
    random.named("reset").below(0, 32) == 0
}

/// The argument at which the softplus has this value. For 0, one at which it is below 1e-17.
pub fn inverse_softplus(y: f64) -> f64 {
    (y + libm::log(-libm::expm1(-y))).max(-40.0)
}

impl Heads {
    pub fn check(&self, common: &Common) -> Result<()> {
        let Self { key_heads, value_heads, decay, .. } = *self;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "`value_heads` is {value_heads}, which is not a multiple of the {key_heads} `key_heads`"
        );
        ensure!(decay >= 0.0, "`decay` is {decay}; it must not be negative");
        self.states.check(common)
    }

    pub fn draws(&self, builder: &InputBuilder) -> Result<Draws> {
        Ok(Draws {
            packing: builder.queries()?,
            random: builder.random,
            is_repeated: self.repeated,
        })
    }

    pub fn can_be_tight(&self, common: &Common) -> bool {
        common.lengths().iter().all(|lengths| lengths.q <= LONGEST_TIGHT)
    }

    /// In a tight case all values of a channel have one sign, so that no sum cancels.
    pub fn kept(&self, common: &Common, is_transposed: bool) -> Kept<'static> {
        let Self { key_size, value_size, .. } = *self;
        let matrix = if is_transposed { [value_size, key_size] } else { [key_size, value_size] };
        Kept {
            shape: [&[self.value_heads], &matrix[..]].concat(),
            dtype: self.states.dtype_or(DType::F32),
            has_columns: true,
            fill: match common.design {
                Design::Tight => &|random, row| fill_with(row, |at| one_or_two(random, at)),
                _ => &|random, row| random.fill(0.3, row),
            },
        }
    }

    /// Adds the queries or the keys. `finish` gets each row of normal values, with its place and stream.
    pub fn add_keys(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        draws: &Draws,
        finish: impl Fn(Place, Random, &mut [f64]) + Sync,
    ) -> Result<Name> {
        let shape = [draws.tokens(), self.key_heads, self.key_size];
        builder.generate(name, builder.common.dtype, &shape, |_, row, values| {
            let (place, random) = draws.of_row(name, row, self.key_heads);
            let shared = draws.random.named("shared").at(place.head);
            fill_with(values, |at| random.normal(at) + self.alignment * shared.normal(at));
            finish(place, random, values);
        })
    }

    pub fn add_values(
        &self,
        builder: &mut InputBuilder,
        name: Name,
        draws: &Draws,
    ) -> Result<Name> {
        let shape = [draws.tokens(), self.value_heads, self.value_size];
        let is_tight = builder.common.design == Design::Tight;
        builder.generate(name, builder.common.dtype, &shape, |_, row, values| {
            let random = draws.of_row(name, row, self.value_heads).1;
            match is_tight {
                true => fill_with(values, |at| one_or_two(random, at)),
                false => random.fill(1.0, values),
            }
        })
    }

    /// Adds an input with one number for each token and head.
    pub fn add_scalars(
        &self,
        builder: &mut InputBuilder,
        (name, dtype): (Name, DType),
        draws: &Draws,
        value: impl Fn(Place, Random) -> f64 + Sync,
    ) -> Result<Name> {
        let heads = self.value_heads;
        builder.generate(name, dtype, &[draws.tokens(), heads], |_, token, row| {
            fill_with(row, |head| {
                let (place, random) = draws.of_row(name, token * heads + head, heads);
                value(place, random)
            });
        })
    }

    pub fn cost(&self, common: &Common) -> Cost {
        let state = product(&[self.value_heads, self.key_size, self.value_size]);
        let elements = 30.0 * state * common.lengths().len() as f64;
        Cost { elements, products: 20.0 * state * common.queries() as f64 }
    }

    /// `names` are those of the queries, the keys and the values.
    pub fn footprint(&self, step: &Step, names: [Name; 3]) -> Footprint {
        let common = step.common();
        let keys = [common.queries(), self.key_heads, self.key_size];
        let values = [common.queries(), self.value_heads, self.value_size];
        let footprint = Footprint::new(step)
            .input(names[0], common.dtype, &keys)
            .input(names[1], common.dtype, &keys)
            .input(names[2], common.dtype, &values)
            .sampled_output("out", common.dtype, &values);
        self.states.count(footprint, common, &self.kept(common, false))
    }

    pub fn smaller(&self) -> Vec<Change> {
        let heads = |keys: usize, values: usize| {
            vec![("key_heads", keys.into()), ("value_heads", values.into())]
        };
        let group = self.value_heads / self.key_heads;
        let fewer =
            [(1, 1), (1, group), (2, 2 * group), (self.key_heads, self.key_heads)].into_iter();
        let fewer =
            fewer.filter(|(_, values)| *values < self.value_heads).map(|(k, v)| heads(k, v));
        let sizes = [
            any_or_aligned("key_size", self.key_size),
            any_or_aligned("value_size", self.value_size),
        ];
        fewer.chain(sizes.concat()).collect()
    }
}

/// Makes a row the unit vector of one channel.
pub fn one_hot(row: &mut [f64], channel: usize) {
    row.fill(0.0);
    row[channel % row.len()] = 1.0;
}
