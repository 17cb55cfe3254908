//! The end of a row-wise operation: its result `y`, or with `quantize` the codes and scales of `y`.
//!
//! The quantizer gets the kernel's own `y`, which is right only within its budget. So a scale is right
//! if some right `y` gives it, and so is a code under the scale that the kernel returned.

use std::sync::Arc;

use ndarray::{Array2, s};

use super::quantize::{Cells, DIVISION_ERROR, LOG2_ERROR, Params, require_usable};
use crate::approx::Approx;
use crate::bind::{Binder, finite_values};
use crate::error::require;
use crate::format::power_of_two_from;
use crate::{DType, Element, Error, Expected, Fault, Output, Result, Rule, Scope};

/// What becomes of `y`.
pub struct Ending<'a> {
    y: Output,
    pub quantizer: Option<(Params, Cells<'a>)>,
}

/// The scale of one cell, and the least and the largest that are right.
#[derive(Clone, Copy)]
struct Scale {
    value: f32,
    least: f32,
    most: f32,
}

impl<'a> Ending<'a> {
    pub(crate) fn bind(
        y: Output,
        quantize: Option<Params>,
        binder: &Binder<'a, '_>,
    ) -> Result<Self> {
        let mut ending = Self { y, quantizer: None };
        match quantize {
            None => {
                require!(binder.get("scale").is_none(), "input `scale` needs `quantize`");
            }
            Some(settings) => {
                let cells = settings.bind(binder, ending.matrix());
                let cells = cells.map_err(|cause| Error::new(format!("`quantize`: {cause}")))?;
                ending.quantizer = Some((settings, cells));
            }
        }
        Ok(ending)
    }

    /// The shape of `y`, with a row for each token.
    pub fn matrix(&self) -> [usize; 2] {
        [self.y.shape[0], self.y.shape[1..].iter().product()]
    }

    pub(crate) fn outputs(&self) -> Vec<Output> {
        match &self.quantizer {
            None => vec![self.y.clone()],
            Some((settings, cells)) => settings.outputs(&self.matrix(), &cells.scale_shape).into(),
        }
    }

    /// The tokens to compute. Where several share a scale, that is all of them.
    pub(crate) fn tokens(&self, scope: &Scope) -> Vec<usize> {
        match &self.quantizer {
            Some((_, cells)) if cells.cell[0] > 1 => Vec::from_iter(0..self.y.shape[0]),
            _ => scope.tokens(self.y.shape[0]),
        }
    }

    /// `compute` gives one row of `y`, by its number. Unfused code rounds it to `kept` before it quantizes.
    pub(crate) fn expect(
        &self,
        tokens: &[usize],
        kept: DType,
        compute: impl Fn(usize) -> Result<Vec<Approx>> + Sync,
    ) -> Result<Vec<Expected>> {
        let [_, columns] = self.matrix();
        let width = self.y.shape[self.y.shape.len() - 1];
        let heads = columns / width;
        let rows =
            Vec::from_iter(tokens.iter().flat_map(|token| token * heads..(token + 1) * heads));
        let dtype = if self.quantizer.is_some() { kept } else { self.y.dtype };
        let rule = Rule::independent(rows.len() * width);
        let y = Expected::by_rows(&self.y, rule, &rows, |at, elements| {
            let row = compute(rows[at])?;
            elements.iter_mut().zip(row).for_each(|(element, y)| *element = y.finish(dtype));
            Ok(())
        })?;
        let Some((settings, cells)) = &self.quantizer else { return Ok(vec![y]) };
        let y = y.elements.into_shape_with_order((tokens.len(), columns));
        let y = y.expect("the heads of a token follow each other");
        self.quantized(*settings, cells, tokens, y)
    }

    fn quantized(
        &self,
        settings: Params,
        cells: &Cells,
        tokens: &[usize],
        y: Array2<Element>,
    ) -> Result<Vec<Expected>> {
        let [q, scale] = settings.outputs(&self.matrix(), &cells.scale_shape);
        let [cell_rows, cell_columns] = cells.cell;
        let across = y.ncols().div_ceil(cell_columns);
        let mut bands = Vec::from_iter(tokens.iter().step_by(cell_rows).map(|at| at / cell_rows));
        // A tensor without rows still has its one scale.
        bands.extend((tokens.is_empty() && cells.scale_shape == [1]).then_some(0));
        let given = cells.scale.map(|given| finite_values("scale", given)).transpose()?;
        let scales = Array2::from_shape_fn((bands.len(), across), |(band, column)| {
            if let Some(given) = &given {
                let value = given[bands[band] * across + column] as f32;
                return Scale { value, least: value, most: value };
            }
            let rows = band * cell_rows..y.nrows().min((band + 1) * cell_rows);
            let columns = column * cell_columns..y.ncols().min((column + 1) * cell_columns);
            settings.scale_near(y.slice(s![rows, columns]).iter())
        });
        require_usable(scales.iter().map(|scale| scale.value))?;

        let codes = Expected::by_rows(&q, Rule::Values, tokens, |row, codes| {
            for (column, (code, y)) in codes.iter_mut().zip(y.row(row)).enumerate() {
                let scale = scales[[row / cell_rows, column / cell_columns]].value;
                *code = Element::exact(settings.quantized(y.value, scale));
            }
            Ok(())
        })?;
        let stored = Expected::by_rows(&scale, Rule::Values, &bands, |band, stored| {
            let own = stored.iter_mut().zip(scales.row(band));
            own.for_each(|(stored, scale)| *stored = Element::exact(scale.value.into()));
            Ok(())
        })?;

        let (tokens, y) = (tokens.to_vec(), Arc::new(y));
        let codes = codes.judged_by(move |row, got, returned| {
            let own_scales = returned.get("scale")?;
            got.chunks(cell_columns).enumerate().find_map(|(cell, got)| {
                let scale = own_scales.get(tokens[row] / cell_rows * across + cell) as f32;
                let y = y.slice(s![row, cell * cell_columns..]);
                let at =
                    (0..got.len()).find(|at| !settings.accepts_near(got[*at], y[*at], scale))?;
                let what = format!(
                    "holds {}; {:e} over its scale {scale:e} gives {}",
                    got[at],
                    y[at].value as f32,
                    settings.quantized(y[at].value, scale)
                );
                Some(Fault { column: cell * cell_columns + at, what })
            })
        });
        let is_power = settings.pow2_scale && given.is_none();
        let stored = stored.judged_by(move |band, got, _| {
            let is_right = |column: &usize| {
                let (got, scale) = (got[*column] as f32, scales[[band, *column]]);
                (scale.least..=scale.most).contains(&got)
                    && (!is_power || power_of_two_from(got) == got)
            };
            let column = (0..got.len()).find(|column| !is_right(column))?;
            let due = scales[[band, column]].value;
            Some(Fault {
                column,
                what: format!("holds {:e}; expected {due:e}", got[column] as f32),
            })
        });
        Ok(vec![codes, stored])
    }
}

impl Params {
    fn scale_near<'a>(&self, cell: impl Iterator<Item = &'a Element> + Clone) -> Scale {
        let moved = |side: f64| {
            let sizes = cell.clone().map(|y| y.value.abs() + side * f64::from(y.bound));
            self.scale_of(sizes.fold(0.0, f64::max))
        };
        let [value, least, most] = [0.0, -1.0, 1.0].map(moved);
        let slack = if self.pow2_scale { LOG2_ERROR } else { DIVISION_ERROR as f32 };
        let all = [value, least * (1.0 - slack), most * (1.0 + DIVISION_ERROR as f32)];
        let [value, least, most] = if self.pow2_scale { all.map(power_of_two_from) } else { all };
        Scale { value, least, most }
    }

    /// Whether a right value of `y` gives this code.
    fn accepts_near(&self, got: f64, y: Element, scale: f32) -> bool {
        if scale == 0.0 {
            return got == 0.0;
        }
        let reach = f64::from(y.bound) + DIVISION_ERROR * y.value.abs();
        let [least, most] =
            [-reach, reach].map(|by| self.rounded((y.value + by) / f64::from(scale)));
        (least..=most).contains(&got) && self.rounded(got) == got
    }
}
