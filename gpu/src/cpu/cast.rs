//! Encodes by searching a table of the format's values, a method unlike the reference's.

use anyhow::Result;
use kernproof_reference::ops::cast::{Cast, Direction};
use kernproof_reference::{Inputs, Layout, Op, Params, Specials};

use super::{Implementation, Written};
use crate::strict_precision;

pub const CAST: Implementation =
    Implementation { op: Cast::NAME, run, precision: strict_precision };

fn run(params: &Params, inputs: &Inputs) -> Result<Vec<Written>> {
    let problem = Cast::problem(params, inputs)?;
    let table = Table::new(problem.format.layout());
    let convert = |x: f64| match problem.settings.direction {
        Direction::Encode => f32::from(table.encode(x, problem.settings.saturate)),
        Direction::Decode => table.decode(x as u16) as f32,
    };
    Ok(vec![Written::whole(
        problem.output().name,
        problem.input.to_vec().into_iter().map(convert).collect(),
    )])
}

struct Table {
    layout: Layout,
    sign_bit: u16,
    /// Every finite magnitude by code, then the one that would follow.
    magnitudes: Vec<f64>,
}

impl Table {
    fn new(layout: Layout) -> Self {
        let per_binade = 1_u16 << layout.fraction_bits;
        let magnitude = |code: u16| {
            let (exponent, fraction) = (i32::from(code / per_binade), f64::from(code % per_binade));
            let subnormal = exponent == 0 && layout.specials != Specials::PowersOfTwo;
            let (lead, exponent) = if subnormal { (0.0, 1) } else { (1.0, exponent) };
            (lead + fraction / f64::from(per_binade)) * 2_f64.powi(exponent - layout.bias)
        };
        let magnitudes = (0..=layout.largest_code + 1).map(magnitude).collect();
        Self { layout, sign_bit: per_binade << layout.exponent_bits, magnitudes }
    }

    fn decode(&self, code: u16) -> f64 {
        let Layout { largest_code, nan_code, specials, .. } = self.layout;
        let magnitude = match code % self.sign_bit {
            _ if Some(code) == nan_code => f64::NAN,
            finite if finite <= largest_code => self.magnitudes[usize::from(finite)],
            next if next == largest_code + 1 && specials == Specials::Ieee => f64::INFINITY,
            _ => f64::NAN,
        };
        if code < self.sign_bit { magnitude } else { -magnitude }
    }

    fn encode(&self, x: f64, saturate: bool) -> u16 {
        let Layout { largest_code, nan_code, specials, .. } = self.layout;
        let nan = nan_code.unwrap_or_default();
        let unsigned = specials == Specials::PowersOfTwo;
        if x.is_nan() || (unsigned && x <= 0.0) {
            return if saturate && !x.is_nan() { 0 } else { nan };
        }
        let above = self.magnitudes.partition_point(|value| *value < x.abs());
        let above = above.clamp(1, self.magnitudes.len() - 1);
        let middle = (self.magnitudes[above - 1] + self.magnitudes[above]) / 2.0;
        let goes_up = x.abs() > middle || (x.abs() == middle && (unsigned || above % 2 == 0));
        let mut code = (above - usize::from(!goes_up)) as u16;
        if saturate || specials == Specials::Finite {
            code = code.min(largest_code);
        }
        match specials {
            Specials::UnsignedZero if code > largest_code => nan,
            Specials::UnsignedZero if code == 0 => 0,
            _ if x.is_sign_negative() => self.sign_bit | code,
            _ => code,
        }
    }
}
