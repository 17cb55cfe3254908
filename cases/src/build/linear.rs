//! Inputs of `fp8_quantize` and `fp8_block_gemm`, and the weights of any layer.

use std::ops::Range;

use anyhow::Result;
use kernproof_reference::DType;
use kernproof_reference::ops::fp8::{gemm, quantize};

use super::Scene;
use crate::design::rounding_edges;
use crate::random::Random;
use crate::settings::Design;

/// Normal values of this size fill E4M3 without leaving it.
const CODE_SPREAD: f64 = 100.0;

/// From a quarter to four, so that a neighbour's scale is always a wrong one.
fn magnitude(random: Random, index: usize) -> f64 {
    libm::exp2(4.0 * random.uniform(index) - 2.0)
}

/// With `flat` every term is positive, so that what a sum loses adds up.
fn values(design: Design, random: Random, spread: f64, row: &mut [f64]) {
    random.fill(spread, row);
    if design == Design::Flat {
        row.iter_mut().for_each(|x| *x = x.abs());
    }
}

pub fn quantize(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, shape) = (scene.settings, [scene.tokens()?, scene.settings.in_features]);
    let quantizer: quantize::Settings = settings.of("fp8_quantize")?;
    let (([rows, columns], scale_shape), largest) =
        (quantizer.cells(shape)?, f64::from(quantizer.largest()));
    let edges = Vec::from_iter(
        rounding_edges(quantizer.format).into_iter().map(f64::from).filter(|x| x.abs() <= largest),
    );
    let cells = scene.random.named("cells");
    let mut names = vec![scene.generate("x", settings.dtype, &shape, |random, row, values| {
        random.fill(settings.spread, values);
        for (across, values) in values.chunks_mut(columns).enumerate() {
            let cell = cells.at(row / rows).at(across);
            match (settings.design, cell.below(1, 6)) {
                (Design::Edges, 0) if scale_shape != [1] => values.fill(0.0),
                (Design::Edges, 1) if scale_shape != [1] => {
                    values.iter_mut().for_each(|x| *x *= 1e-6)
                }
                // The scale is a power of two, so ties stay ties. The largest value comes last.
                (Design::Edges, _) => {
                    let scale = libm::exp2(cell.below(2, 5) as f64 - 5.0);
                    values.iter_mut().enumerate().for_each(|(at, x)| {
                        *x = edges[random.at(across).below(at, edges.len())] * scale
                    });
                    values[values.len() - 1] = -largest * scale;
                }
                _ => values.iter_mut().for_each(|x| *x *= magnitude(cell, 0)),
            }
        }
    })?];
    if settings.static_scale {
        // Some values are clipped.
        names.push(scene.scales("scale", &scale_shape, settings.spread / largest)?);
    }
    Ok(names)
}

pub fn gemm(scene: &mut Scene) -> Result<Vec<&'static str>> {
    let (settings, tokens) = (scene.settings, scene.tokens()?);
    let gemm::Settings { mode, block_shape, out_dtype } = settings.of("fp8_block_gemm")?;
    let (rows, depth) = (settings.out_features, settings.in_features);
    let mut names = scene.weights(["w", "w_scale"], &[rows, depth], Some(block_shape), None)?;
    let (dtype, spread) = if mode == gemm::Mode::W8a8 {
        (DType::E4M3, CODE_SPREAD)
    } else {
        (out_dtype, settings.spread)
    };
    names.push(scene.generate("a", dtype, &[tokens, depth], |random, _, row| {
        values(settings.design, random, spread, row)
    })?);
    if mode == gemm::Mode::W8a8 {
        names.push(scene.scales(
            "a_scale",
            &[tokens, depth.div_ceil(block_shape[1].max(1))],
            settings.spread / CODE_SPREAD,
        )?);
    }
    if settings.bias {
        names.push(scene.generate("bias", out_dtype, &[rows], |random, _, row| {
            random.fill(settings.spread, row)
        })?);
    }
    Ok(names)
}

impl Scene<'_> {
    pub(super) fn tokens(&self) -> Result<usize> {
        Ok(self.packing(|lengths| lengths.q)?.tokens())
    }

    fn scales(
        &mut self,
        name: &'static str,
        shape: &[usize],
        typical: f64,
    ) -> Result<&'static str> {
        self.generate(name, DType::F32, shape, |random, _, row| {
            row.iter_mut()
                .enumerate()
                .for_each(|(at, scale)| *scale = typical * magnitude(random, at))
        })
    }

    /// Weights that keep the size of their input; FP8 with scales if there is a block shape. Of
    /// experts, only the `used` ones are built.
    pub(super) fn weights(
        &mut self,
        [name, scale_name]: [&'static str; 2],
        shape: &[usize],
        block: Option<[usize; 2]>,
        used: Option<&[usize]>,
    ) -> Result<Vec<&'static str>> {
        let (outer, (rows, depth)) =
            (&shape[..shape.len() - 2], (shape[shape.len() - 2], shape[shape.len() - 1]));
        let (design, size) = (self.settings.design, 1.0 / (depth as f64).sqrt());
        let (dtype, spread) =
            if block.is_some() { (DType::E4M3, CODE_SPREAD) } else { (self.settings.dtype, size) };
        let plan = self.plan(dtype, shape, 0)?;
        let parts: Option<Vec<Range<usize>>> =
            used.map(|used| used.iter().map(|expert| *expert..expert + 1).collect());
        let (view, random) =
            (plan.place(&mut self.memory, parts.as_deref())?, self.random.named(name));
        let used = used.unwrap_or(&[0]);
        self.memory.write_rows(&view, used.len() * rows, |at, row| {
            let number = used[at / rows] * rows + at % rows;
            values(design, random.at(number), spread, row);
            number
        });
        self.tensors.insert(name.to_owned(), view);
        let Some(block) = block.map(|block| block.map(|size| size.max(1))) else {
            return Ok(vec![name]);
        };
        let scale_shape = [outer, &[rows.div_ceil(block[0]), depth.div_ceil(block[1])]].concat();
        Ok(vec![name, self.scales(scale_name, &scale_shape, size / CODE_SPREAD / 2.0)?])
    }
}
