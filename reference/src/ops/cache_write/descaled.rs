//! The caches whose scales are computed as each token is written. a is the largest magnitude under one
//! scale, g is `k_scale` or `v_scale`, and each `*` and `/` is one f32 operation.
//!
//! ```text
//! E4M3:   e = max(a / 448, 1e-6)    for a head          code = e4m3(x * (1 / e))
//! NVFP4:  e = e4m3(a / (6 * g))     for 16 channels     code = e2m1(x * (1 / (e * g)))
//! ```
//!
//! GPUs divide approximately. So both neighbours are right near a boundary, and the codes are judged
//! under the scale that the kernel stored.

use super::{KvCacheWrite, Problem, Side};
use crate::bind::{Binder, finite_row};
use crate::confusion::Misread;
use crate::error::{refuse, require};
use crate::nvfp4::e4m3;
use crate::ops::descales::{Descale, KvFormat};
use crate::ops::fp8::quantize::DIVISION_ERROR;
use crate::{DType, Element, Expected, Fault, Format, Result, Rule, Scope};

/// The least scale of a head in E4M3.
pub const LEAST_SCALE: f32 = 1e-6;

/// How one side of the cache is quantized.
#[derive(Clone, Copy)]
struct Codec {
    format: Format,
    global: f32,
    /// A kernel with the confusion `nibbles-swapped` has 1.
    first_nibble: usize,
}

pub(super) fn bind<'a>(binder: &Binder<'a, '_>, sides: &mut [Side<'a>; 2]) -> Result<()> {
    for (side, name) in sides.iter_mut().zip(["k_descale", "v_descale"]) {
        side.descale = Descale::bind(binder, name, (side.cache, side.new.view.width()), None)?;
        let Some(descale) = side.descale else { continue };
        let (cache, scale) = (side.cache_name, format!("`{}_scale`", &name[..1]));
        match (side.cache.dtype(), side.scale) {
            (DType::U8, Some(global)) => {
                require!(global > 0.0, "{scale} is {global}; it must be positive");
            }
            (DType::E4M3, Some(global)) => {
                require!(global == 1.0, "{scale} is {global}; beside `{name}` in f32 it must be 1");
                let groups = descale.tensor.view.width();
                require!(
                    groups == 1,
                    "`{name}` has {groups} scales for a head; an E4M3 cache has 1"
                );
            }
            (dtype, _) => {
                refuse!("`{name}` needs an E4M3 or NVFP4 cache, but `{cache}` is {dtype}")
            }
        }
    }
    let [k, v] = sides.each_ref().map(|side| side.descale.is_some());
    require!(k == v, "`k_descale` and `v_descale` go together, and the call has only one");
    Ok(())
}

pub(super) fn expect(problem: &Problem, descales: [Descale; 2]) -> Result<Vec<Expected>> {
    expect_with(problem, descales, 0)
}

pub(super) fn nibbles_swapped(call: &Misread, _: &Scope) -> Option<Vec<Expected>> {
    let problem =
        call.problem::<KvCacheWrite>().filter(|it| it.settings.kv_format == KvFormat::Nvfp4)?;
    expect_with(&problem, [problem.sides[0].descale?, problem.sides[1].descale?], 1).ok()
}

fn expect_with(
    problem: &Problem,
    descales: [Descale; 2],
    first_nibble: usize,
) -> Result<Vec<Expected>> {
    let of_side = |at: usize| {
        let side = &problem.sides[at];
        let format = if side.cache.dtype() == DType::U8 { Format::E2M1 } else { Format::E4M3Fn };
        written(
            problem,
            side,
            descales[at],
            Codec { format, global: side.scale.unwrap_or(1.0), first_nibble },
        )
    };
    let ([k_cache, k_descale], [v_cache, v_descale]) = (of_side(0)?, of_side(1)?);
    Ok(vec![k_cache, v_cache, k_descale, v_descale])
}

/// The codes, with a span for each scale, and the scales.
fn written(
    problem: &Problem,
    side: &Side,
    descale: Descale,
    codec: Codec,
) -> Result<[Expected; 2]> {
    let (pages, groups) = (problem.pages, descale.tensor.view.width());
    let (size, span) = (side.new.view.width() / groups, side.cache.view.width() / groups);
    let (mut values, mut code_starts, mut scale_elements) = (Vec::new(), Vec::new(), Vec::new());
    for &(token, slot) in &problem.writes {
        for head in 0..pages.heads {
            values.extend(finite_row(&side.cache_name[..1], side.new, token * pages.heads + head)?);
            code_starts
                .extend((0..groups).map(|group| (pages.row(slot, head) * groups + group) * span));
            scale_elements
                .extend((0..groups).map(|group| descale.element(pages, slot, head, group)));
        }
    }
    let largest = |group: &[f64]| group.iter().fold(0.0, |largest, x| x.abs().max(largest)) as f32;
    let scales = Vec::from_iter(values.chunks(size).map(|group| codec.scales(largest(group))));

    let mut codes =
        Expected::new(side.cache_name, Rule::Values, (scales.len(), span), |at| code_starts[at])?;
    for ((stored, group), scale) in
        codes.flat_mut().chunks_mut(span).zip(values.chunks(size)).zip(&scales)
    {
        let own = Vec::from_iter(group.iter().map(|x| codec.code(*x, scale[0], 1.0)));
        stored
            .iter_mut()
            .zip(codec.packed(&own))
            .for_each(|(stored, x)| *stored = Element::exact(x));
    }
    let mut stored =
        Expected::new(descale.name, Rule::Values, (scales.len(), 1), |at| scale_elements[at])?;
    stored
        .flat_mut()
        .iter_mut()
        .zip(&scales)
        .for_each(|(x, scale)| *x = Element::exact(scale[0].into()));

    let name = descale.name;
    let codes = codes.judged_by(move |at, got, returned| {
        let scale = returned.get(name)?.get(scale_elements[at]) as f32;
        let (got, group) = (codec.unpacked(got), &values[at * size..][..size]);
        let due = |channel: usize, factor: f64| codec.code(group[channel], scale, factor);
        let is_right = |channel: &usize| {
            [1.0, 1.0 - DIVISION_ERROR, 1.0 + DIVISION_ERROR]
                .iter()
                .any(|near| got[*channel] == due(*channel, *near))
        };
        let channel = (0..size).find(|channel| !is_right(channel))?;
        let (got, x, due) = (got[channel], group[channel] as f32, due(channel, 1.0));
        let what = format!("holds the value {got}; {x:e} under its scale {scale:e} gives {due}");
        Some(Fault { column: channel * span / size, what })
    });
    let stored = stored.judged_by(move |at, got, _| {
        let ([due, least, most], got) = (scales[at], got[0] as f32);
        (!(least..=most).contains(&got))
            .then(|| Fault { column: 0, what: format!("holds {got:e}; expected {due:e}") })
    });
    Ok([codes, stored])
}

impl Codec {
    fn is_nvfp4(self) -> bool {
        self.format == Format::E2M1
    }

    /// The scale of a group with this largest magnitude, and the least and the largest that are right.
    fn scales(self, largest: f32) -> [f32; 3] {
        let ratio = largest / (self.format.largest() as f32 * self.global);
        [1.0, 1.0 - DIVISION_ERROR as f32, 1.0 + DIVISION_ERROR as f32].map(|near| {
            match self.is_nvfp4() {
                true => e4m3(ratio * near),
                false => ratio.max(LEAST_SCALE) * near,
            }
        })
    }

    /// The value of the code that `x` gets, if the kernel's quotient is off by the factor `near`.
    fn code(self, x: f64, scale: f32, near: f64) -> f64 {
        let inverse = if scale == 0.0 { 0.0 } else { (scale * self.global).recip() };
        let largest = self.format.largest();
        let scaled = (f64::from(x as f32 * inverse) * near).clamp(-largest, largest);
        self.format.encode(scaled).map_or(f64::NAN, |code| self.format.decode(code))
    }

    /// The elements of the cache that hold these values.
    fn packed(self, values: &[f64]) -> Vec<f64> {
        if !self.is_nvfp4() {
            return values.to_vec();
        }
        let code = |x: f64| self.format.encode(x).unwrap_or_default();
        let byte =
            |pair: &[f64]| code(pair[self.first_nibble]) | code(pair[1 - self.first_nibble]) << 4;
        values.chunks(2).map(|pair| byte(pair).into()).collect()
    }

    fn unpacked(self, elements: &[f64]) -> Vec<f64> {
        if !self.is_nvfp4() {
            return elements.to_vec();
        }
        let value =
            |byte: f64, nibble: usize| self.format.decode(byte as u16 >> (4 * nibble) & 0xF);
        let nibbles = [self.first_nibble, 1 - self.first_nibble];
        elements.iter().flat_map(|byte| nibbles.map(|nibble| value(*byte, nibble))).collect()
    }
}
