//! Finds the keys that a wrong row left out or took in, by fitting its output.

use std::ops::Range;

use ndarray::{Array1, Array2, ArrayView1};

use super::Attention;
use super::score::Row;
use crate::confusion::{Misread, WrongRow};

/// A fit looks at this number of channels.
const CHANNELS: usize = 32;
/// With fewer channels, some set of keys would fit by chance.
const LEAST_CHANNELS: usize = 8;
/// The number of hidden keys on each side of a row that are tried.
const REACH: usize = 256;
/// A longer row is not fitted.
const MOST_KEYS: usize = 1 << 18;
/// The sizes of the aligned blocks of keys that may be missing inside a row.
const BLOCKS: [usize; 6] = [1, 16, 32, 64, 128, 256];

/// The keys in and around one row.
pub(crate) struct Keys {
    /// The number of the first.
    pub first: usize,
    pub scores: Vec<f64>,
    /// A row for each key, with the channels that [`channels`] picked.
    pub values: Array2<f64>,
    /// The keys that the row should see, counted from `first`.
    pub visible: Range<usize>,
    pub sink: f64,
}

/// A way to get a row wrong. Keys are counted from [`Keys::first`].
enum Mistake {
    Drops(Range<usize>),
    Adds(Range<usize>),
    Repeats(usize),
    /// This number of further keys score 0 and hold zeros.
    Pads(usize),
}

/// Whether keys are missing or extra.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Change {
    Dropped,
    Added,
}

/// Says which keys the first row has wrong, if such a change explains each of the rows.
pub(crate) fn fit(
    rows: &[WrongRow],
    change: Change,
    noun: &str,
    keys_of: impl Fn(usize, &[usize]) -> Option<Keys>,
) -> Option<String> {
    let mut descriptions = Vec::new();
    for row in rows {
        let channels = channels(row)?;
        let keys = keys_of(row.number, &channels).filter(|keys| keys.scores.len() <= MOST_KEYS)?;
        let mistake = keys.best_fit(row, &channels)?;
        (matches!(mistake, Mistake::Drops(_)) == (change == Change::Dropped)).then_some(())?;
        descriptions.push(format!("out{:?} {}", row.index, keys.describe(&mistake, noun)));
    }
    descriptions.into_iter().next()
}

pub(super) fn of_attention(call: &Misread, rows: &[WrongRow], change: Change) -> Option<String> {
    let problem = call.problem::<Attention>().filter(|problem| {
        let has_descales = problem.descales.iter().any(Option::is_some);
        !problem.settings.is_lossy() && problem.mask.is_none() && !has_descales
    })?;
    fit(rows, change, "key", |number, channels| {
        let token = number / problem.q_heads;
        let head = number % problem.q_heads;
        let sequence = problem.sequences.iter().find(|one| one.queries.contains(&token))?;
        let row = Row::new(&problem, sequence, token, head).ok()?;
        let around =
            row.visible.start.saturating_sub(REACH)..sequence.keys.min(row.visible.end + REACH);
        (around.len() <= MOST_KEYS).then_some(())?;

        let q = Array1::from(problem.q.row(number)) * problem.product_scale();
        let place = |key: usize| problem.kv_row(sequence, key, problem.kv_head_of[head]);
        let score =
            |key: usize| row.score(key, q.dot(&Array1::from(problem.k.row(place(key))))).value;
        let mut values = Array2::zeros((around.len(), channels.len()));
        for (key, mut into) in around.clone().zip(values.rows_mut()) {
            let v = problem.v.row(place(key));
            into.iter_mut()
                .zip(channels)
                .for_each(|(x, at)| *x = v[*at] * problem.settings.v_scale);
        }
        Some(Keys {
            first: around.start,
            scores: around.clone().map(score).collect(),
            values,
            visible: row.visible.start - around.start..row.visible.end - around.start,
            sink: row.sink,
        })
    })
}

/// The channels that are furthest off, and as many that are spread over the row.
fn channels(row: &WrongRow) -> Option<Vec<usize>> {
    let width = row.got.len();
    (width >= LEAST_CHANNELS && row.got.iter().all(|x| x.is_finite())).then_some(())?;
    let error = |at: &usize| (row.got[*at] - row.expected[*at].value).abs();
    let mut chosen = Vec::from_iter(0..width);
    chosen.sort_by(|a, b| error(b).total_cmp(&error(a)));
    chosen.truncate(CHANNELS / 2);
    chosen.extend((0..CHANNELS / 2).map(|at| at * width / (CHANNELS / 2)));
    chosen.sort_unstable();
    chosen.dedup();
    Some(chosen)
}

impl Keys {
    /// Each key's weight times its values, and then its weight. The largest visible weight is 1.
    fn terms(&self, top: f64) -> Array2<f64> {
        let width = self.values.ncols();
        Array2::from_shape_fn((self.scores.len(), width + 1), |(key, at)| {
            (self.scores[key] - top).exp() * if at < width { self.values[[key, at]] } else { 1.0 }
        })
    }

    /// The mistake with the fewest keys among those that fit about as well as the best.
    fn best_fit(&self, row: &WrongRow, channels: &[usize]) -> Option<Mistake> {
        let Range { start, end } = self.visible;
        let top = self.scores[start..end].iter().fold(self.sink, |top, score| top.max(*score));
        let top = if top.is_finite() { top } else { 0.0 };
        let terms = self.terms(top);
        let sink = (self.sink - top).exp();
        let misfit = |sums: ArrayView1<f64>| misfit(row, channels, sums, sink);

        // Sums from both ends keep the small weights that a difference of two sums would lose.
        let mut before = Array2::<f64>::zeros((end - start + 1, terms.ncols()));
        let mut after = before.clone();
        for count in 1..=end - start {
            let sum = &before.row(count - 1) + &terms.row(start + count - 1);
            before.row_mut(count).assign(&sum);
            let sum = &after.row(count - 1) + &terms.row(end - count);
            after.row_mut(count).assign(&sum);
        }
        let whole = before.row(end - start);
        // A row that is barely wrong fits too many things.
        (misfit(whole) > 3.0).then_some(())?;

        let mut fits = Vec::new();
        let mut consider = |mistake: Mistake, sums: Array1<f64>| {
            fits.extend(Some((misfit(sums.view()), mistake)).filter(|fit| fit.0 <= 1.0));
        };
        for key in start..end {
            let aligned =
                BLOCKS.into_iter().filter(|size| (self.first + key).is_multiple_of(*size));
            let blocks = aligned.map(|size| key..end.min(key + size));
            for keys in
                blocks.chain([start..key + 1, key..end]).filter(|keys| keys.len() < end - start)
            {
                let sums = &before.row(keys.start - start) + &after.row(end - keys.end);
                consider(Mistake::Drops(keys), sums);
            }
            consider(Mistake::Repeats(key), &whole + &terms.row(key));
        }
        let mut sums = whole.to_owned();
        for key in end..self.scores.len() {
            sums += &terms.row(key);
            consider(Mistake::Adds(end..key + 1), sums.clone());
        }
        sums.assign(&whole);
        for key in (0..start).rev() {
            sums += &terms.row(key);
            consider(Mistake::Adds(key..start), sums.clone());
        }
        // Padding only scales the output, so it is named only where it takes most of the weight.
        let total = channels.len();
        for count in (1..=REACH).filter(|count| *count as f64 * (-top).exp() > whole[total] + sink)
        {
            sums.assign(&whole);
            sums[total] += count as f64 * (-top).exp();
            consider(Mistake::Pads(count), sums.clone());
        }

        let best = fits.iter().map(|fit| fit.0).reduce(f64::min)?;
        let good = fits.into_iter().filter(|fit| fit.0 <= 1.5 * best + 0.05);
        good.map(|fit| fit.1).min_by_key(|mistake| match mistake {
            Mistake::Drops(keys) | Mistake::Adds(keys) => keys.len(),
            Mistake::Repeats(_) => 1,
            Mistake::Pads(count) => *count,
        })
    }

    fn describe(&self, mistake: &Mistake, noun: &str) -> String {
        let named = |keys: &Range<usize>| match keys.len() {
            1 => format!("{noun} {}", self.first + keys.start),
            _ => format!("{noun}s {} to {}", self.first + keys.start, self.first + keys.end - 1),
        };
        let due = format!("it should see {}", named(&self.visible));
        match mistake {
            Mistake::Drops(keys) if keys.end == self.visible.end => {
                format!("lacks the last {}: {} ({due})", count(keys.len(), noun), named(keys))
            }
            Mistake::Drops(keys) if keys.start == self.visible.start => {
                format!("lacks the first {}: {} ({due})", count(keys.len(), noun), named(keys))
            }
            Mistake::Drops(keys) => format!("lacks {} ({due})", named(keys)),
            Mistake::Adds(keys) if self.visible.is_empty() => {
                format!("sees {}, and should see none", named(keys))
            }
            Mistake::Adds(keys) => format!("also sees {} ({due})", named(keys)),
            Mistake::Repeats(key) => format!("counts {} twice", named(&(*key..key + 1))),
            Mistake::Pads(added) => {
                format!("gives weight to {} of padding, with the score 0", count(*added, noun))
            }
        }
    }
}

fn count(number: usize, noun: &str) -> String {
    if number == 1 { format!("1 {noun}") } else { format!("{number} {noun}s") }
}

/// How far the kernel's row is from the output of these sums, as a share of what rounding allows.
fn misfit(row: &WrongRow, channels: &[usize], sums: ArrayView1<f64>, sink: f64) -> f64 {
    let total = (sums[channels.len()] + sink).max(f64::MIN_POSITIVE);
    let size =
        |values: &mut dyn Iterator<Item = f64>| values.fold(0.0, |most, x| x.abs().max(most));
    let largest = size(&mut sums.iter().take(channels.len()).map(|sum| sum / total));
    // The budgets are those of the right row, so they shrink with an output that is smaller.
    let shrink = (largest / size(&mut channels.iter().map(|at| row.expected[*at].value))).min(1.0);
    let mut worst = 0.0_f64;
    for (sum, &at) in sums.iter().zip(channels) {
        let allowed = shrink * f64::from(row.expected[at].bound) + 2.0 * row.roundoff * largest;
        let share = (row.got[at] - sum / total).abs() / allowed;
        // Hidden keys may hold NaN, and then explain nothing.
        worst = if share.is_nan() { f64::INFINITY } else { worst.max(share) };
    }
    worst
}
