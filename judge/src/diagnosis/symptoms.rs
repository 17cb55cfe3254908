//! Causes that any operation can have, which show in the wrong output alone.
//!
//! A wrong name is worse than none. So each must account for every wrong element, and is given only
//! where the inputs could have told it from other faults.

use kernproof_reference::{Element, Expected, Output, POISON, Rule, Tensor, WrongRow};

use super::causes::{self, General};
use crate::{Cause, rule};

/// The number of wrong rows that are looked at closely.
const SAMPLE: usize = 6;
/// A shorter row, or a smaller output, could match a pattern by chance.
const LEAST_ELEMENTS: usize = 8;

/// An output that is outside its budget.
pub struct Wrong<'a> {
    output: &'a Output,
    expected: &'a Expected,
    got: Tensor<'a>,
    /// The rows of `expected` that have an element outside its bound.
    rows: Vec<usize>,
}

/// A few of the rows, from all over the output.
fn spread(rows: &[usize]) -> impl Iterator<Item = usize> {
    rows.iter().copied().step_by(rows.len().div_ceil(SAMPLE).max(1))
}

impl<'a> Wrong<'a> {
    pub fn new(output: &'a Output, expected: &'a Expected, got: Tensor<'a>) -> Self {
        let mut wrong = Self { output, expected, got, rows: Vec::new() };
        let has_wrong = |row: &usize| wrong.wrong_elements(*row).next().is_some();
        wrong.rows = (0..expected.starts.len()).filter(has_wrong).collect();
        wrong
    }

    fn read(&self, row: usize) -> Vec<f64> {
        let mut values = vec![0.0; self.expected.elements.ncols()];
        self.got.read(self.expected.starts[row], &mut values);
        values
    }

    /// What the kernel gave, and what it should have, for each element of a row.
    fn pairs(&self, row: usize) -> impl Iterator<Item = (f64, &'a Element)> + use<'a> {
        self.read(row).into_iter().zip(self.expected.elements.row(row))
    }

    fn is_outside(&self, got: f64, element: &Element) -> bool {
        rule::bound_used(self.expected.rule, self.output.dtype, got, element) > 1.0
    }

    /// The number in the output of each wrong element of a row, with its value and the right one.
    fn wrong_elements(&self, row: usize) -> impl Iterator<Item = (usize, f64, f64)> {
        let all = (self.expected.starts[row]..).zip(self.pairs(row));
        all.filter(|(_, (got, element))| self.is_outside(*got, element))
            .map(|(at, (got, element))| (at, got, element.value))
    }

    fn all_wrong_elements(&self) -> impl Iterator<Item = (usize, f64, f64)> {
        self.rows.iter().flat_map(|row| self.wrong_elements(*row))
    }

    /// The index of a row, without the last axis.
    fn index(&self, row: usize) -> Vec<usize> {
        let mut index = self.got.view.index_of(self.expected.starts[row]);
        index.pop();
        index
    }

    fn place(&self, row: usize) -> String {
        format!("{}{:?}", self.output.name, self.index(row))
    }

    /// A row's largest error, as a share of its largest value.
    fn gross_error(&self, row: usize) -> f64 {
        let (mut error, mut size) = (0.0_f64, f64::MIN_POSITIVE);
        for (got, element) in self.pairs(row) {
            error = error.max((got - element.value).abs());
            size = size.max(element.value.abs()).max(got.abs());
        }
        error / size
    }

    /// Some of the rows that are furthest off, for a confusion that is fitted to them.
    pub fn some_rows(&self) -> Vec<WrongRow> {
        let describe = |row: usize| WrongRow {
            number: self.expected.starts[row] / self.got.view.width(),
            index: self.index(row),
            got: self.read(row),
            expected: self.expected.elements.row(row).to_vec(),
            roundoff: self.output.dtype.roundoff(),
        };
        let errors = Vec::from_iter(self.rows.iter().map(|row| self.gross_error(*row)));
        let least = errors.iter().copied().fold(0.0, f64::max) / 4.0;
        let far = self.rows.iter().zip(errors).filter(|(_, error)| *error >= least);
        spread(&Vec::from_iter(far.map(|(row, _)| *row))).map(describe).collect()
    }

    /// Whether every wrong element is too small, as the results of a sum that stalls are.
    pub fn falls_short(&self) -> bool {
        let is_short =
            |(_, got, right): (_, f64, f64)| got != 0.0 && (0.0..1.0).contains(&(got / right));
        !self.rows.is_empty() && self.all_wrong_elements().all(is_short)
    }

    /// Whether some wrong element is infinite, and no wrong one is finite and too large.
    pub fn overflows(&self) -> bool {
        let is_too_large =
            |(_, got, right): (_, f64, f64)| got.is_finite() && got.abs() > right.abs();
        self.all_wrong_elements().any(|(_, got, _)| got.is_infinite())
            && !self.all_wrong_elements().any(is_too_large)
    }

    /// A cause that shows in which elements are wrong, or in what they hold.
    pub fn cause(&self) -> Option<Cause> {
        let of_rows =
            || self.unwritten().or_else(|| self.empty_rows()).or_else(|| self.zero_rows());
        let has_rows = !self.rows.is_empty();
        has_rows
            .then(of_rows)
            .flatten()
            .or_else(|| self.constant_factor())
            .or_else(|| self.misplaced())
    }

    fn name(&self, general: &General, details: &str) -> Option<Cause> {
        Some(Cause::new(general.name, format!("{}: {details}", general.summary)))
    }

    /// Such as "3 of the 40 rows of `out`, first out[7, 0]".
    fn extent(&self) -> String {
        let (name, judged) = (self.output.name, self.expected.starts.len());
        format!(
            "{} of the {judged} rows of `{name}`, first {}",
            self.rows.len(),
            self.place(self.rows[0])
        )
    }

    /// An output starts with every bit set. No arithmetic gives that NaN, and -1 is a common result.
    fn unwritten(&self) -> Option<Cause> {
        let is_poison =
            |(at, ..): (usize, _, _)| self.got.bytes(at, 1).iter().all(|byte| *byte == POISON);
        (self.got.dtype().is_float() && !self.output.in_place).then_some(())?;
        self.all_wrong_elements().all(is_poison).then_some(())?;
        self.name(&causes::NEVER_WRITTEN, &format!("in {}", self.extent()))
    }

    /// The rows that have nothing to sum are the only ones with an exact result and no budget.
    fn empty_rows(&self) -> Option<Cause> {
        let is_empty = |element: &Element| {
            element.bound == 0.0 && (element.value == 0.0 || element.value.is_infinite())
        };
        let is_empty_row = |row: &usize| self.expected.elements.row(*row).iter().all(is_empty);
        let has_budget = matches!(self.expected.rule, Rule::Budget { .. });
        (has_budget && self.rows.iter().all(is_empty_row)).then_some(())?;
        let is_nan = self.all_wrong_elements().all(|(_, got, _)| got.is_nan());
        self.name(
            if is_nan { &causes::NAN_ON_EMPTY_ROWS } else { &causes::EMPTY_ROWS },
            &self.extent(),
        )
    }

    fn zero_rows(&self) -> Option<Cause> {
        let is_zero = |row: usize| self.read(row).iter().all(|x| *x == 0.0);
        let is_wide = self.expected.elements.ncols() >= LEAST_ELEMENTS;
        (is_wide && self.rows.iter().all(|row| is_zero(*row))).then_some(())?;
        // If no row is right, the kernel may have done anything.
        (0..self.expected.starts.len()).any(|row| !is_zero(row)).then_some(())?;
        self.name(&causes::ZERO_ROWS, &self.extent())
    }

    fn constant_factor(&self) -> Option<Cause> {
        matches!(self.expected.rule, Rule::Budget { .. }).then_some(())?;
        let all = || (0..self.expected.starts.len()).flat_map(|row| self.pairs(row));
        let noisy = || all().filter(|(_, element)| element.sigma > 0.0);
        let (mut count, mut sizes, mut squares) = (0.0, 0.0, 0.0);
        let (mut signal, mut shared) = (0.0, 0.0);
        for (got, &Element { value, sigma, .. }) in noisy() {
            let weight = f64::from(sigma).powi(-2);
            count += 1.0;
            sizes += value.abs();
            squares += value * value;
            signal += weight * value * value;
            shared += weight * value * got;
        }
        let factor = shared / signal;
        // Where all values are alike, any fault looks like a factor. So does a biased rounding.
        let is_varied = count >= LEAST_ELEMENTS as f64 && squares * count > 1.1 * sizes * sizes;
        let is_clear = (factor - 1.0).abs() > 2.5 * self.output.dtype.roundoff();
        (is_varied && is_clear && factor.is_normal()).then_some(())?;

        // The scaled result may have been rounded once more, perhaps to a subnormal number.
        let slack = |value: f64| self.output.dtype.half_ulp(factor * value);
        let residue = |got: f64, element: &Element| (got - factor * element.value).abs();
        let is_within = |(got, element): (f64, &Element)| {
            !self.is_outside(got, element) && !element.value.is_finite()
                || residue(got, element)
                    <= factor.abs() * f64::from(element.bound) + slack(element.value)
        };
        let square = |(got, element): (f64, &Element)| {
            let sigma = (factor * f64::from(element.sigma)).hypot(slack(element.value) / 2.0);
            (residue(got, element) / sigma).powi(2)
        };
        let left = (noisy().map(square).sum::<f64>() / count).sqrt();
        let explained = (factor - 1.0).abs() * (signal / count).sqrt();
        let is_resolved = all().any(|(got, element)| got.abs() > 8.0 * slack(element.value));
        (all().all(is_within) && left < 1.25 && explained > 2.0 * left && is_resolved)
            .then_some(())?;

        let share = crate::percent((factor - 1.0).abs());
        let size = match factor {
            0.5..1.0 => format!(", or {share} too small"),
            1.0..1.5 => format!(", or {share} too large"),
            _ => String::new(),
        };
        let digits = if (0.01..1e4).contains(&factor.abs()) {
            format!("{factor:.4}")
        } else {
            format!("{factor:.3e}")
        };
        let details = format!("`{}` is {digits} times what it should be{size}", self.output.name);
        self.name(&causes::CONSTANT_FACTOR, &details)
    }

    /// The one row whose right result a wrong row holds.
    fn source_of(&self, row: usize) -> Option<usize> {
        let got = self.read(row);
        got.iter().any(|x| x.is_finite() && *x != got[0]).then_some(())?;
        let holds = |other: &usize| {
            let mut pairs = got.iter().zip(self.expected.elements.row(*other));
            pairs.all(|(got, element)| !self.is_outside(*got, element))
        };
        let mut sources = (0..self.expected.starts.len()).filter(holds);
        sources.next().filter(|_| sources.next().is_none())
    }

    fn misplaced(&self) -> Option<Cause> {
        (self.expected.elements.ncols() >= LEAST_ELEMENTS && !self.output.in_place).then_some(())?;
        // A row that is barely wrong may be as near to a neighbour by chance.
        let is_far =
            |row: &usize| 2 * self.wrong_elements(*row).count() > self.expected.elements.ncols();
        let moves = spread(&self.rows)
            .map(|row| Some((row, self.source_of(row).filter(|_| is_far(&row))?)));
        let moves: Vec<(usize, usize)> = moves.collect::<Option<_>>()?;
        let &(first, source) = moves.first()?;

        let sequence =
            |token: usize| self.output.sequences.iter().position(|rows| rows.contains(&token));
        let differs = |what: &dyn Fn(&[usize]) -> Option<usize>| {
            moves.iter().all(|(row, source)| what(&self.index(*row)) != what(&self.index(*source)))
        };
        let keeps_token = moves
            .iter()
            .all(|(row, source)| self.index(*row).first() == self.index(*source).first());
        let general = match self.output.axes.get(1) {
            Some(&"head") if keeps_token => &causes::OTHER_HEAD,
            _ if differs(&|index| sequence(*index.first()?)) => &causes::OTHER_SEQUENCE,
            _ => &causes::OTHER_ROW,
        };
        self.name(
            general,
            &format!("{} holds the result of {}", self.place(first), self.place(source)),
        )
    }
}
