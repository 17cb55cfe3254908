//! Probes of a recurrence. They stop its decay, and read a difference of two rows of the state that
//! is 0, or tiny, unless something was rounded.

use std::ops::Range;

use super::delta::Gate;
use super::recurrence::{Kind, Problem};
use crate::format::power_of_two;
use crate::probe::Rig;
use crate::{DType, Op, Result};

/// Keys of this length leave a norm's `eps` below an f32's last bit.
const NORMALISED: f64 = 16.0;
/// No gate is more than 1e-17 from its limit at this argument.
const SATURATED: f64 = 40.0;
/// A number that needs all bits of every type, so that its products are rounded.
const UNEVEN: f64 = 0.7;
/// Every type holds this number, and none of 16 bits holds 0.7 more.
const CANCELLED: f64 = 512.0;
/// Sums in f32 leave less than this share of two terms that cancel.
const F32_RESIDUE: f64 = power_of_two(-17);
/// More than this share is no rounding.
const LARGEST_RESIDUE: f64 = power_of_two(-6);

/// The first tokens of one sequence and head, and how their inputs are named.
struct Bench<'a, 'b> {
    rig: &'b mut Rig<'a>,
    problem: Problem<'a>,
    names: [&'static str; 3],
    tokens: Range<usize>,
    source: Option<usize>,
    /// The factor of a query or a key.
    length: f64,
}

pub(super) fn probe<O: for<'a> Op<Problem<'a> = Problem<'a>>>(rig: &mut Rig) -> Result<()> {
    let problem = rig.problem::<O>()?;
    let (out, stored) = (problem.v.dtype(), problem.states.dtype());
    let mut bench = Bench::new(rig, problem);
    let intermediates = bench.as_mut().and_then(Bench::intermediates);
    let state = bench.as_mut().and_then(Bench::state);
    let step = bench.as_mut().and_then(Bench::step);
    // A query reads the rounded state, whose error is not that of an operand.
    let intermediates = intermediates.filter(|own| *own == DType::F32 || Some(*own) != state);
    // What cannot be measured on this call keeps its default.
    rig.measured.note("intermediates", intermediates.unwrap_or(out), out);
    state.into_iter().for_each(|state| rig.measured.note("state", state, stored));
    step.into_iter().for_each(|step| rig.measured.note("dt", step, DType::F32));
    Ok(())
}

impl<'a, 'b> Bench<'a, 'b> {
    fn new(rig: &'b mut Rig<'a>, problem: Problem<'a>) -> Option<Self> {
        let focused = problem.states.owner(rig.focus(0)).into_iter();
        let mut sequences = focused.chain(&problem.states.sequences);
        let sequence = sequences.find(|one| !one.is_padding && !one.tokens.is_empty())?.clone();
        (problem.key_size >= 3 && problem.value_size >= 4).then_some(())?;
        for name in ["dt_bias", "a_log", "a", "d"] {
            rig.fill(name, 0.0);
        }
        rig.fill("z", 1.0);
        let (names, length) = match problem.kind {
            Kind::Delta(gates) => {
                let settings = gates.settings;
                rig.fill("g", if settings.gate == Gate::Log { 0.0 } else { -SATURATED });
                rig.fill("beta", gates.beta.dtype().round(UNEVEN));
                (["q", "k", "v"], if settings.qk_l2norm { NORMALISED } else { 0.5 })
            }
            Kind::Scan(gates) => {
                rig.fill("dt", gates.dt.dtype().round(UNEVEN));
                (["c", "b", "x"], 1.0)
            }
        };
        Some(Self { rig, problem, names, tokens: sequence.tokens, source: sequence.source, length })
    }

    fn clear(&mut self) {
        self.names.into_iter().for_each(|name| self.rig.fill(name, 0.0));
        // A pool may be huge, so only the rows of head 0 in the sequence's slot are written.
        let (states, heads) = (&self.problem.states, self.problem.heads);
        let rows = states.shape[1];
        for row in self.source.into_iter().flat_map(|entry| (entry * heads * rows..).take(rows)) {
            self.rig.write(states.input_name(), row, &[]);
        }
    }

    /// Gives a token of head 0 its key and its value.
    fn write(&mut self, token: usize, key: [f64; 3], value: [f64; 4]) -> Option<()> {
        let token = self.tokens.clone().nth(token)?;
        self.rig.write(
            self.names[1],
            token * self.problem.key_heads,
            &key.map(|k| k * self.length),
        )?;
        self.rig.write(self.names[2], token * self.problem.heads, &value)
    }

    fn set_initial_row(&mut self, row: usize, values: [f64; 4]) -> Option<()> {
        let Problem { heads, key_size, value_size, .. } = self.problem;
        let first = self.source? * heads * key_size * value_size;
        let [of_key, of_value] =
            if self.problem.is_transposed() { [1, key_size] } else { [value_size, 1] };
        let name = self.problem.states.input_name();
        (0..4).try_for_each(|j| {
            self.rig.write_at(name, first + row * of_key + j * of_value, &[values[j]])
        })
    }

    fn read(&mut self, token: usize, query: [f64; 3]) -> Option<Vec<f64>> {
        let token = self.tokens.clone().nth(token)?;
        self.rig.write(
            self.names[0],
            token * self.problem.key_heads,
            &query.map(|q| q * self.length),
        )?;
        self.rig.run("out", token * self.problem.heads)
    }

    /// Two rows hold 3 c and -7 c, and a query of 7 and 3 reads them. Unlike the exact numbers, rounded
    /// ones do not cancel. One token reads them from its initial state.
    fn intermediates(&mut self) -> Option<DType> {
        self.clear();
        let [first, second] = [3.0, -7.0].map(|factor| [1.0, 1.25, 1.5, 1.75].map(|c| factor * c));
        let reader = usize::from(self.tokens.len() > 1);
        if reader == 1 {
            self.write(0, [1.0, 0.0, 0.0], first)?;
            self.write(1, [0.0, 1.0, 0.0], second)?;
        } else {
            self.set_initial_row(0, first)?;
            self.set_initial_row(1, second)?;
        }
        let difference = self.read(reader, [7.0, 3.0, 0.0])?;
        let sum = self.read(reader, [7.0, -3.0, 0.0])?;
        let shares = (0..4).map(|j| 2.0 * (difference[j] / sum[j]).abs());
        let residue = shares.max_by(f64::total_cmp).filter(|residue| *residue < LARGEST_RESIDUE)?;
        let out = self.problem.v.dtype();
        Some(match residue {
            ..F32_RESIDUE => DType::F32,
            _ if residue <= 4.0 * out.roundoff() => out,
            _ if residue <= DType::F16.roundoff() => DType::F16,
            _ => DType::BF16,
        })
    }

    /// One token writes a large value to two rows, the next moves them apart by a small one, and the
    /// third reads their difference. The last channel has no large value, and is the control.
    fn state(&mut self) -> Option<DType> {
        self.clear();
        self.write(0, [1.0, 1.0, 0.0], [power_of_two(9), power_of_two(12), 0.0, 0.0])?;
        self.write(1, [1.0, -1.0, 0.0], [0.5, 0.5, 0.0, 0.5])?;
        let got = self.read(2, [1.0, -1.0, 0.0])?;
        (got[3].is_normal() && got[2] == 0.0).then_some(())?;
        let [in_bf16, in_f16] = [0, 1].map(|j| got[j] / got[3]);
        let is_kept = |share: f64| (0.25..2.0).contains(&share);
        match (in_bf16, in_f16) {
            (0.0, 0.0) => Some(DType::BF16),
            (_, 0.0) if is_kept(in_bf16) => Some(DType::F16),
            _ => (is_kept(in_bf16) && is_kept(in_f16)).then_some(DType::F32),
        }
    }

    /// A large `dt` cancels all of a bias but 0.7. Of that, bf16 keeps nothing, and f16 keeps 0.5.
    fn step(&mut self) -> Option<DType> {
        let bias = self.problem.dt_bias.filter(|_| matches!(self.problem.kind, Kind::Scan(_)))?;
        (bias.dtype() == DType::F32).then_some(())?;
        self.clear();
        self.write(0, [1.0, 0.0, 0.0], [1.0; 4])?;
        let mut step_of = |dt: f64, bias: f64| {
            self.rig.fill("dt", dt);
            self.rig.fill("dt_bias", bias);
            self.read(0, [1.0, 0.0, 0.0]).map(|out| out[0])
        };
        let got = step_of(-CANCELLED, CANCELLED + UNEVEN)?;
        // Limits of the step can make all three alike, so the finest type comes first.
        let left = [(DType::F32, UNEVEN), (DType::F16, 0.5), (DType::BF16, 0.0)];
        let mut is_left =
            |rest: f64| step_of(0.0, rest).is_some_and(|own| (got - own).abs() <= 0.02 * own.abs());
        left.into_iter().find(|(_, rest)| is_left(*rest)).map(|(dtype, _)| dtype)
    }
}
