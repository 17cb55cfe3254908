//! Input designs: the real values of Q, K and V, chosen so that faults show in the output.

use kernproof_reference::ops::attention::Align;

use super::attention_layer::AttentionLayer;
use super::masks::spans_of;
use super::one_hot::OneHot;
use crate::batch::{Lengths, Place};
use crate::common::{Common, Design};
use crate::random::Random;
use crate::values::NEGLIGIBLE_LOGIT;

/// The number of keys in a ladder that score far above the rest. Each of these rungs has values only in
/// the channels with its number, modulo this.
const RUNGS: usize = 8;
/// K holds this in the channels through which a design sets the scores, by Q's value there.
const STEER: f64 = 16.0;
/// Terraces of this number of keys score 0 to 3 steps below the first one, so that some are clearly
/// negligible and some borderline.
const TERRACE_KEYS: usize = 128;
const TERRACE_STEP: f64 = 1.0;
/// These keys score as high as the first terrace, and this query of head 0 sees no steps. The size of the
/// tiles decides how many other scores they keep from being skipped.
const RAISED_KEYS: std::ops::Range<usize> = 192..224;
const LEVEL_QUERY: usize = 17;
/// `falloff` leaves this number of leading keys alone.
const LEADING_KEYS: usize = 32;

pub struct Designer<'a> {
    layer: &'a AttentionLayer,
    design: Design,
    spread: f64,
    lengths: &'a [Lengths],
    scale: f64,
    streams: [Random; 3],
    /// For each sequence and KV head, the key of each rung.
    rungs: Vec<Vec<usize>>,
    one_hot: OneHot,
    /// With the design `tight`, no query attends to these keys.
    is_second_list: bool,
}

impl<'a> Designer<'a> {
    pub fn new(
        layer: &'a AttentionLayer,
        common: &Common,
        lengths: &'a [Lengths],
        random: Random,
    ) -> Self {
        let scale = layer.scale.unwrap_or(1.0 / (layer.head_size as f64).sqrt());
        let mut designer = Self {
            layer,
            design: common.design,
            spread: common.spread,
            lengths,
            scale: if scale == 0.0 { 1.0 } else { scale },
            streams: ["q", "k", "v"].map(|name| random.named(name)),
            rungs: Vec::new(),
            one_hot: OneHot::new(common.longest()),
            is_second_list: false,
        };
        if common.design == Design::Ladder {
            let heads = layer.kv_heads;
            let random = random.named("rungs");
            let rungs = |at: usize| designer.place_rungs(at / heads, random.at(at));
            designer.rungs = (0..lengths.len() * heads).map(rungs).collect();
        }
        designer
    }

    /// The designer of keys that a query sees beside those of its own tokens.
    pub fn for_second_list(self) -> Self {
        Self { is_second_list: true, ..self }
    }

    pub fn is_tight(&self) -> bool {
        self.design == Design::Tight
    }

    /// Scores have a standard deviation of `spread`, whatever the scale.
    pub fn query(&self, place: Place, row: &mut [f64]) {
        let random = self.stream(0, place);
        random.fill(self.spread / (self.scale * (row.len() as f64).sqrt()), row);
        let steer = |score: f64| score / (STEER * self.scale);
        match self.design {
            Design::Flat => row.fill(0.0),
            Design::Tight => {
                // If a query sees any key, it sees the one nearest to it.
                let last = self.lengths[place.sequence].k.saturating_sub(1);
                let nearest = (self.position(place).max(0) as usize).min(last);
                self.one_hot.query(nearest, self.scale, row);
            }
            Design::Sunk => row[0] = steer(-self.layer.depth),
            Design::Terraced if (place.token, place.head) == (LEVEL_QUERY, 0) => row[0] = 0.0,
            Design::Terraced => row[0] = steer(-TERRACE_STEP * STEER),
            Design::Ladder => {
                let top = self.log_of_keys_seen(self.lengths[place.sequence]) + 14.0;
                let random = random.named("rung");
                for (rung, x) in row.iter_mut().take(RUNGS).enumerate() {
                    *x = steer(top - 8.0 * random.uniform(rung));
                }
            }
            _ => {}
        }
    }

    pub fn key(&self, place: Place, row: &mut [f64]) {
        self.stream(1, place).fill(1.0, row);
        match self.design {
            Design::Sunk => row[0] = STEER,
            Design::Tight => {
                let position = (!self.is_second_list).then_some(place.token);
                self.one_hot.key(position, self.stream(1, place), row);
            }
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
        let random = self.stream(2, place);
        if self.is_tight() {
            return OneHot::value(random, row);
        }
        let rung = self.rung(place);
        let falloff = if place.token < LEADING_KEYS { 1.0 } else { self.layer.falloff };
        let magnitude = self.layer.magnitude * falloff;
        if self.design != Design::Flat && rung.is_none() {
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
        match self.design {
            Design::Sunk => row[0] = 0.0,
            Design::Ladder => row.iter_mut().take(RUNGS).for_each(|x| *x = STEER / 4.0),
            _ => {}
        }
    }

    /// A sink logit that takes a share of the weight that is neither all nor nothing. A tight case leaves it none.
    pub fn sink_level(&self) -> f64 {
        let log_keys =
            self.lengths.iter().map(|lengths| self.log_of_keys_seen(*lengths)).fold(0.0, f64::max);
        match self.design {
            Design::Sunk => log_keys - self.layer.depth,
            Design::Ladder => log_keys + 12.0,
            Design::Tight => NEGLIGIBLE_LOGIT,
            _ => log_keys - 1.0,
        }
    }

    fn stream(&self, tensor: usize, place: Place) -> Random {
        self.streams[tensor].at(place.sequence).at(place.token).at(place.head)
    }

    /// The logarithm of how many keys a row sees at most.
    fn log_of_keys_seen(&self, lengths: Lengths) -> f64 {
        let window = self.layer.window().unwrap_or(usize::MAX);
        libm::log(lengths.k.min(window).max(1) as f64)
    }

    /// Where a query stands among the keys of its sequence.
    pub fn position(&self, place: Place) -> i64 {
        let Lengths { q, k } = self.lengths[place.sequence];
        place.token as i64
            + if self.layer.causal_align == Align::TopLeft { 0 } else { k as i64 - q as i64 }
    }

    /// The keys of a sequence that tower over the rest, for its first KV head.
    pub fn rungs(&self, sequence: usize) -> &[usize] {
        self.rungs.get(sequence * self.layer.kv_heads).map_or(&[], Vec::as_slice)
    }

    fn rung(&self, place: Place) -> Option<usize> {
        let rungs = self.rungs.get(place.sequence * self.layer.kv_heads + place.head)?;
        rungs.iter().position(|key| *key == place.token)
    }

    /// Puts rungs on both sides of the edges that the first and the last query meet, and then of tile edges.
    fn place_rungs(&self, sequence: usize, random: Random) -> Vec<usize> {
        let lengths = self.lengths[sequence];
        let queries = lengths.q as i64;
        let keys = lengths.k as i64;
        let first = if self.layer.causal_align == Align::TopLeft { 0 } else { keys - queries };
        let last = first + queries - 1;
        let left = self.layer.window_left.min(keys);
        let right = self.layer.window_right.min(keys);
        let mut edges = vec![last.min(keys - 1) + 1, 0];
        if let size @ 1.. = self.layer.chunk_size as i64 {
            edges.push(last.div_euclid(size) * size);
        }
        if self.layer.spans > 0 {
            let [.., latest, earliest] = spans_of(self.layer.spans, sequence, lengths);
            edges.extend([earliest.end as i64, latest.end as i64]);
        }
        edges.extend((left >= 0).then_some(last - left));
        edges
            .extend((self.layer.rel_extent > 0).then_some(last + 1 - self.layer.rel_extent as i64));
        edges.push(first + 1 + if self.layer.causal { 0 } else { right.max(0) });

        let oldest = if left >= 0 { (first - left).clamp(0, keys) } else { 0 };
        let anywhere = |draw: usize| oldest + random.below(draw, (keys - oldest) as usize) as i64;
        let units = [self.layer.page_size.unwrap_or(16) as i64, 64, 128, 32];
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
