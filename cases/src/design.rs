//! Input designs: the real values of Q, K and V, chosen so that faults show in the output.

use kernproof_reference::Format;
use kernproof_reference::ops::attention::{self, Align};

use crate::random::Random;
use crate::settings::{Design, Lengths, Settings};

/// Keys that tower over the rest in a ladder. Each owns the channels with its number, modulo this.
const RUNGS: usize = 8;
/// What a steering channel of K holds; Q's value there sets the score.
const STEER: f64 = 16.0;
/// Runs of keys lie 0 to 3 steps below the first run: some clearly faint, some borderline.
const TERRACE_KEYS: usize = 128;
const TERRACE_STEP: f64 = 1.0;
/// These keys are as high as the first run, and this query of head 0 sees no steps. How much they keep
/// from being skipped depends on the size of the tiles.
const RAISED_KEYS: std::ops::Range<usize> = 192..224;
const LEVEL_QUERY: usize = 17;
/// The keys that `falloff` spares.
const LEADING_KEYS: usize = 32;
/// The standard deviation of stale values, against 1 for live ones.
pub const STALE_SPREAD: f64 = 100.0;

pub struct Designer<'a> {
    settings: &'a Settings,
    attention: &'a attention::Settings,
    lengths: &'a [Lengths],
    scale: f64,
    streams: [Random; 3],
    /// For each sequence and KV head, the key of each rung.
    rungs: Vec<Vec<usize>>,
}

/// One head of one token.
#[derive(Clone, Copy)]
pub struct Place {
    pub sequence: usize,
    /// The index among the sequence's queries or keys.
    pub token: usize,
    pub head: usize,
}

impl<'a> Designer<'a> {
    pub fn new(
        settings: &'a Settings,
        attention: &'a attention::Settings,
        lengths: &'a [Lengths],
        random: Random,
    ) -> Self {
        let scale = attention.scale_for(settings.head_size);
        let scale = if scale == 0.0 { 1.0 } else { scale };
        let streams = ["q", "k", "v"].map(|name| random.named(name));
        let mut designer = Self { settings, attention, lengths, scale, streams, rungs: Vec::new() };
        if settings.design == Design::Ladder {
            let (heads, random) = (settings.kv_heads, random.named("rungs"));
            let rungs = |at: usize| designer.place_rungs(lengths[at / heads], random.at(at));
            designer.rungs = (0..lengths.len() * heads).map(rungs).collect();
        }
        designer
    }

    /// Scores have a standard deviation of `spread`, whatever the scale.
    pub fn query(&self, place: Place, row: &mut [f64]) {
        let random = self.stream(0, place);
        random.fill(self.settings.spread / (self.scale * (row.len() as f64).sqrt()), row);
        let steer = |score: f64| score / (STEER * self.scale);
        match self.settings.design {
            Design::Normal
            | Design::Edges
            | Design::Tied
            | Design::Close
            | Design::Negative
            | Design::Spikes => {}
            Design::Flat => row.fill(0.0),
            Design::Sunk => row[0] = steer(-self.settings.depth),
            Design::Terraced if (place.token, place.head) == (LEVEL_QUERY, 0) => row[0] = 0.0,
            Design::Terraced => row[0] = steer(-TERRACE_STEP * STEER),
            Design::Ladder => {
                let (top, random) =
                    (self.crowd(self.lengths[place.sequence]) + 14.0, random.named("rung"));
                for (rung, x) in row.iter_mut().take(RUNGS).enumerate() {
                    *x = steer(top - 8.0 * random.uniform(rung));
                }
            }
        }
    }

    pub fn key(&self, place: Place, row: &mut [f64]) {
        self.stream(1, place).fill(1.0, row);
        match self.settings.design {
            Design::Sunk => row[0] = STEER,
            Design::Terraced if RAISED_KEYS.contains(&place.token) => row[0] = 0.0,
            Design::Terraced => {
                row[0] = ((place.token / TERRACE_KEYS) * (1 + place.head % 2) % 4) as f64
            }
            Design::Ladder => {
                let rung = self.rung(place);
                for (channel, x) in row.iter_mut().take(RUNGS).enumerate() {
                    *x = if rung == Some(channel) { STEER } else { 0.0 };
                }
            }
            _ => {}
        }
    }

    pub fn value(&self, place: Place, row: &mut [f64]) {
        let (random, rung) = (self.stream(2, place), self.rung(place));
        let falloff = if place.token < LEADING_KEYS { 1.0 } else { self.settings.falloff };
        let magnitude = self.settings.magnitude * falloff;
        if self.settings.design != Design::Flat && rung.is_none() {
            return random.fill(magnitude, row);
        }
        for (channel, x) in row.iter_mut().enumerate() {
            let owned = rung.is_none_or(|rung| channel % RUNGS == rung);
            *x = if owned { (1.0 + random.uniform(channel)) * magnitude } else { 0.0 };
        }
    }

    /// A key for an unused slot, which would take over a designed row that attended to it.
    pub fn stale_key(&self, random: Random, row: &mut [f64]) {
        random.fill(1.0, row);
        match self.settings.design {
            Design::Sunk => row[0] = 0.0,
            Design::Ladder => row.iter_mut().take(RUNGS).for_each(|x| *x = STEER / 4.0),
            _ => {}
        }
    }

    /// A sink logit that takes a share of the weight that is neither all nor nothing.
    pub fn sink_level(&self) -> f64 {
        let crowd = self.lengths.iter().map(|lengths| self.crowd(*lengths)).fold(0.0, f64::max);
        match self.settings.design {
            Design::Sunk => crowd - self.settings.depth,
            Design::Ladder => crowd + 12.0,
            _ => crowd - 1.0,
        }
    }

    fn stream(&self, tensor: usize, place: Place) -> Random {
        self.streams[tensor].at(place.sequence).at(place.token).at(place.head)
    }

    /// The logarithm of how many keys a row sees at most.
    fn crowd(&self, lengths: Lengths) -> f64 {
        let window =
            usize::try_from(self.attention.window_left).map_or(usize::MAX, |left| left + 1);
        libm::log(lengths.k.min(window).max(1) as f64)
    }

    /// Where a query stands among the keys of its sequence.
    pub fn position(&self, place: Place) -> i64 {
        let Lengths { q, k } = self.lengths[place.sequence];
        place.token as i64
            + if self.attention.causal_align == Align::TopLeft { 0 } else { k as i64 - q as i64 }
    }

    /// The keys of a sequence that tower over the rest, for its first KV head.
    pub fn rungs(&self, sequence: usize) -> &[usize] {
        self.rungs.get(sequence * self.settings.kv_heads).map_or(&[], Vec::as_slice)
    }

    fn rung(&self, place: Place) -> Option<usize> {
        let rungs = self.rungs.get(place.sequence * self.settings.kv_heads + place.head)?;
        rungs.iter().position(|key| *key == place.token)
    }

    /// Keys on both sides of the edges that the first and the last query meet, then of tile edges.
    fn place_rungs(&self, lengths: Lengths, random: Random) -> Vec<usize> {
        let (queries, keys) = (lengths.q as i64, lengths.k as i64);
        let first = if self.attention.causal_align == Align::TopLeft { 0 } else { keys - queries };
        let last = first + queries - 1;
        let (left, right) =
            (self.attention.window_left.min(keys), self.attention.window_right.min(keys));
        let mut edges = vec![last.min(keys - 1) + 1, 0];
        edges.extend((left >= 0).then_some(last - left));
        edges.extend(
            (self.settings.rel_extent > 0).then_some(last + 1 - self.settings.rel_extent as i64),
        );
        edges.push(first + 1 + if self.attention.causal { 0 } else { right.max(0) });

        let oldest = if left >= 0 { (first - left).clamp(0, keys) } else { 0 };
        let anywhere = |draw: usize| oldest + random.below(draw, (keys - oldest) as usize) as i64;
        let units = [self.settings.page_size.unwrap_or(16) as i64, 64, 128, 32];
        edges.extend(units.iter().enumerate().map(|(draw, unit)| anywhere(draw) / unit * unit));

        let beside_edges = edges.into_iter().flat_map(|edge| [edge - 1, edge]);
        let mut rungs = Vec::new();
        for key in beside_edges.chain((units.len()..64).map(anywhere)) {
            if (0..keys).contains(&key) && !rungs.contains(&(key as usize)) && rungs.len() < RUNGS {
                rungs.push(key as usize);
            }
        }
        random.named("order").shuffle(&mut rungs);
        rungs
    }
}

/// Every value and midpoint of a format with its f32 neighbours, in both signs, and both range ends.
pub fn rounding_edges(format: Format) -> Vec<f32> {
    let mut values: Vec<f64> =
        (0..=format.layout().largest_code).map(|c| format.decode(c)).collect();
    let top_step = values[values.len() - 1] - values[values.len() - 2];
    values.push(format.largest() + if format == Format::E8M0 { 2.0 * top_step } else { top_step });
    let points = values.windows(2).flat_map(|pair| [pair[0], (pair[0] + pair[1]) / 2.0]);
    let near = points.map(|x| x as f32).flat_map(|x| [x.next_down().abs(), x, x.next_up()]);
    let ends = [0.0, f32::from_bits(1), f32::MIN_POSITIVE, 2.0 * format.largest() as f32, f32::MAX];
    near.chain(ends).chain([f32::INFINITY]).flat_map(|x| [x, -x]).collect()
}
