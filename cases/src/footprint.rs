//! Checks a case against the limits of memory and of the reference, from its description alone.
//!
//! Every figure here is a lower bound, so a case that would fit is never refused. One that is only a
//! little too large gets past this check, and is refused when it is built or judged.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use kernproof_reference::{DType, MAX_EXPECTED, MAX_RESIDENT_BYTES, require_affordable};

use crate::common::Strides;
use crate::description::Description;
use crate::layout::PAD_ELEMENTS;
use crate::step::Step;

/// The large tensors of one step, and the work of judging it.
pub struct Footprint {
    strides: Strides,
    judged_tokens: Option<usize>,
    /// The name and the bytes of each tensor.
    inputs: Vec<(&'static str, f64)>,
    outputs: Vec<(&'static str, f64)>,
    /// The name and the elements of each array that the reference holds at once.
    expected: Vec<(&'static str, f64)>,
    multiply_adds: f64,
}

impl Footprint {
    pub fn new(step: &Step) -> Self {
        Self {
            strides: step.common().strides,
            judged_tokens: step.common().judged_tokens,
            inputs: Vec::new(),
            outputs: Vec::new(),
            expected: Vec::new(),
            multiply_adds: 0.0,
        }
    }

    /// Counts an input, unless an earlier step leaves a tensor of this name.
    pub fn input(mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        self.inputs.push((name, self.bytes(dtype, shape)));
        self
    }

    /// Counts an output whose every element is judged.
    pub fn output(mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        self.outputs.push((name, self.bytes(dtype, shape)));
        self.reference_holds(name, shape)
    }

    /// Counts an output of which only the judged tokens, along its first axis, are computed.
    pub fn sampled_output(mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Self {
        self.outputs.push((name, self.bytes(dtype, shape)));
        let judged = [&[self.judged(shape[0])], &shape[1..]].concat();
        self.reference_holds(name, &judged)
    }

    /// Counts an array that the reference limits like an output.
    pub fn reference_holds(mut self, name: &'static str, shape: &[usize]) -> Self {
        self.expected.push((name, product(shape)));
        self
    }

    /// Counts this number of multiply-adds for each judged one of `tokens`.
    pub fn multiply_adds(self, tokens: usize, per_token: f64) -> Self {
        Self { multiply_adds: self.judged(tokens) as f64 * per_token, ..self }
    }

    /// Counts multiply-adds that differ from token to token. The reference picks one token from each
    /// of several equal stretches, so the cheapest token of each stretch counts.
    pub fn uneven_multiply_adds(self, tokens: usize, mut each: impl Iterator<Item = f64>) -> Self {
        let stretches = self.judged(tokens);
        let cheapest = |stretch: usize| {
            let length = (stretch + 1) * tokens / stretches - stretch * tokens / stretches;
            each.by_ref().take(length).reduce(f64::min).unwrap_or(0.0)
        };
        Self { multiply_adds: (0..stretches).map(cheapest).sum(), ..self }
    }

    /// How many of `tokens` are judged.
    pub fn judged(&self, tokens: usize) -> usize {
        self.judged_tokens.map_or(tokens, |most| most.min(tokens))
    }

    fn bytes(&self, dtype: DType, shape: &[usize]) -> f64 {
        let Some((width, outer)) = shape.split_last() else { return 0.0 };
        let padding = if self.strides.pads(shape.len()) { PAD_ELEMENTS } else { 0 };
        product(outer) * (*width as f64 + padding as f64) * dtype.size() as f64
    }
}

/// The type of an output whose main input has this type.
pub fn output_type(input: DType) -> DType {
    if input.is_fp8() { DType::BF16 } else { input }
}

/// Multiplies sizes that may be too large for an integer.
pub fn product(sizes: &[usize]) -> f64 {
    sizes.iter().map(|size| *size as f64).product()
}

/// What a whole case needs at least.
pub struct Demand {
    pub bytes: f64,
    steps: Vec<Footprint>,
}

impl Demand {
    pub fn of(op: &str, description: &Description) -> Result<Self> {
        let mut demand = Self { bytes: 0.0, steps: Vec::new() };
        for variant in description.variants()? {
            // A step that cannot be sized is left to `build`, which may get by on what earlier steps
            // leave, and otherwise says what is wrong.
            let steps = variant.steps(op).unwrap_or_default();
            let steps = Vec::from_iter(steps.iter().flat_map(|step| (step.recipe.footprint)(step)));
            let bytes = match variant.pipeline() {
                None => bytes_joined_by_name(&steps),
                // A pipeline renames tensors, so which of them its steps share is not known here.
                Some(_) => steps.chunks(1).map(bytes_joined_by_name).fold(0.0, f64::max),
            };
            demand.bytes += bytes * (1 + variant.common().replays) as f64;
            demand.steps.extend(steps);
        }
        Ok(demand)
    }

    pub fn check_memory(&self) -> Result<()> {
        ensure!(
            self.bytes <= MAX_RESIDENT_BYTES as f64,
            "the tensors take {} bytes or more, past the limit of {} GiB",
            self.bytes,
            MAX_RESIDENT_BYTES >> 30
        );
        Ok(())
    }

    pub fn check_all(&self) -> Result<()> {
        self.check_memory()?;
        for step in &self.steps {
            for (name, elements) in &step.expected {
                ensure!(
                    *elements <= MAX_EXPECTED as f64,
                    "the reference would compute {elements} elements for `{name}`, past the limit of 2^{}",
                    MAX_EXPECTED.ilog2()
                );
            }
            require_affordable(step.multiply_adds).context(
                "the reference would take too long, unless `judged_tokens` is set lower",
            )?;
        }
        Ok(())
    }
}

fn bytes_joined_by_name(steps: &[Footprint]) -> f64 {
    let mut present = BTreeSet::new();
    let mut total = 0.0;
    for step in steps {
        for (name, bytes) in &step.inputs {
            if present.insert(*name) {
                total += bytes;
            }
        }
        for (name, bytes) in &step.outputs {
            present.insert(*name);
            total += bytes;
        }
    }
    total
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Case, Catalog, Space, Tier};

    /// The estimate and the truth, or `None` if the case is illegal.
    fn bytes(case: &Case) -> Option<[f64; 2]> {
        let estimate = Demand::of(case.op, &case.description).unwrap().bytes;
        let memory = case.build(0).ok()?.memory;
        let real = memory.resident_bytes() as f64;
        assert!(estimate <= real, "{}: {estimate} bytes are estimated, {real} built", case.id);
        let guards = 2 * kernproof_reference::GUARD_BYTES * memory.buffers().len();
        Some([estimate, real - guards as f64])
    }

    #[test]
    fn every_estimate_is_a_close_lower_bound() {
        let catalog = Catalog::load(&[]).unwrap();
        let mut far = Vec::new();
        for case in catalog.select(&[], Tier::Smoke).unwrap() {
            let [estimate, real] = bytes(&case).unwrap();
            // Padding is counted only in part, and a pipeline by its largest step.
            let strides = case.description.common().strides;
            let is_simple = case.description.pipeline().is_none() && strides == Strides::Packed;
            // A small case has spare pages, and may use more experts than it is sure to.
            if is_simple && real > 1.25 * estimate + (4 << 20) as f64 {
                far.push(format!("{}: {estimate} bytes are estimated, {real} built", case.id));
            }
        }
        assert!(far.is_empty(), "{far:#?}");
    }

    #[test]
    fn no_estimate_of_a_drawn_case_is_too_large() {
        let catalog = Catalog::load(&[]).unwrap();
        for space in Space::all().unwrap() {
            let cases = (0..12).flat_map(|seed| catalog.unlisted(&space.draw(seed)));
            let built = cases.filter(|case| case.cost() < 50_000).filter_map(|case| bytes(&case));
            built.for_each(drop);
        }
    }

    #[test]
    fn no_listed_case_is_past_a_limit() {
        let catalog = Catalog::load(&[]).unwrap();
        let workloads = catalog.workloads_by_peer(&[], true).unwrap();
        let workloads = workloads.into_iter().map(|workload| &workload.case);
        for case in catalog.select(&[], Tier::Stress).unwrap().iter().chain(workloads) {
            let demand = Demand::of(case.op, &case.description).unwrap();
            demand.check_all().unwrap_or_else(|cause| panic!("{}: {cause:#}", case.id));
        }
    }
}
