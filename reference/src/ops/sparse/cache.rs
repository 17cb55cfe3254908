//! `mla_cache_encode` and `mla_cache_decode`: between rows of values and the pages of a packed cache.
//!
//! Both are exact. `crate::mla` has the layout and the arithmetic of each format.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT_OR_E4M3, read_finite};
use crate::mla::{CacheFormat, Page, ScaleRule};
use crate::params::required;
use crate::probe::Probe;
use crate::{
    Approximation, Confusion, DType, Element, Expected, Op, Output, Result, Rule, Scope, Tensor,
    Work,
};

pub struct MlaCacheEncode;

impl Op for MlaCacheEncode {
    const NAME: &str = "mla_cache_encode";
    const INPUTS: &[&str] = &["rows"];
    const OUTPUTS: &[&str] = &["cache"];
    const CONFUSIONS: &[Confusion] = ENCODE_CONFUSIONS;
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = EncodeParams;
    type Problem<'a> = EncodeProblem<'a>;

    fn expect(problem: &EncodeProblem, _: &Scope) -> Result<Vec<Expected>> {
        let output = problem.output();
        let size = problem.page.size;
        let width = problem.rows.view.width();
        let cache = Expected::all_rows(&output, Rule::Exact, |page, elements| {
            let mut bytes = vec![0; elements.len()];
            let mut values = vec![0.0; width];
            for slot in page * size..problem.rows.shape()[0].min((page + 1) * size) {
                read_finite("rows", problem.rows, slot * width, &mut values)?;
                problem.page.encode(
                    problem.settings.scale_rule,
                    &values,
                    (&mut bytes, slot % size),
                );
            }
            elements.iter_mut().zip(bytes).for_each(|(x, byte)| *x = Element::exact(byte.into()));
            Ok(())
        })?;
        Ok(vec![cache])
    }

    fn outputs(problem: &EncodeProblem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &EncodeProblem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(
        mut settings: EncodeParams,
        binder: &mut Binder<'a, '_>,
    ) -> Result<EncodeProblem<'a>> {
        let page = page(settings.format, settings.page_size)?;
        settings.scale_rule = page.format.scale_rule(settings.scale_rule)?;
        binder.define("D", page.format.layout().width, &format!("`format` {}", page.format));
        Ok(EncodeProblem {
            settings,
            page,
            rows: binder.required("rows", FLOAT_OR_E4M3, &["T", "D"])?,
        })
    }

    fn params(problem: &EncodeProblem) -> EncodeParams {
        problem.settings.clone()
    }
}

pub struct MlaCacheDecode;

impl Op for MlaCacheDecode {
    const NAME: &str = "mla_cache_decode";
    const INPUTS: &[&str] = &["cache"];
    const OUTPUTS: &[&str] = &["rows"];
    const CONFUSIONS: &[Confusion] = &[];
    const APPROXIMATIONS: &[Approximation] = &[];
    const PROBE: Option<Probe> = None;

    type Params = DecodeParams;
    type Problem<'a> = DecodeProblem<'a>;

    fn expect(problem: &DecodeProblem, _: &Scope) -> Result<Vec<Expected>> {
        let rows = Expected::all_rows(&problem.output(), Rule::Values, |slot, elements| {
            let mut values = vec![0.0; elements.len()];
            problem.page.decode(problem.page.locate(problem.cache, slot), &mut values);
            elements.iter_mut().zip(values).for_each(|(x, value)| *x = Element::exact(value));
            Ok(())
        })?;
        Ok(vec![rows])
    }

    fn outputs(problem: &DecodeProblem) -> Vec<Output> {
        vec![problem.output()]
    }

    fn work(_: &DecodeProblem) -> Work {
        Work::MEMORY_ONLY
    }

    fn bind<'a>(settings: DecodeParams, binder: &mut Binder<'a, '_>) -> Result<DecodeProblem<'a>> {
        let page = page(settings.format, settings.page_size)?;
        Ok(DecodeProblem { settings, page, cache: page.bind(binder, "cache")? })
    }

    fn params(problem: &DecodeProblem) -> DecodeParams {
        problem.settings.clone()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EncodeParams {
    /// Required. The layout of a packed row.
    pub format: Option<CacheFormat>,
    /// The rows in a page.
    pub page_size: usize,
    /// How a group's scale follows from its largest magnitude. Null is the format's own rule.
    pub scale_rule: Option<ScaleRule>,
    /// Pads a page of `v4_fp8` to a multiple of 576 bytes.
    pub pad_page: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DecodeParams {
    /// Required. The layout of a packed row.
    pub format: Option<CacheFormat>,
    /// The rows in a page.
    pub page_size: usize,
}

impl Default for EncodeParams {
    fn default() -> Self {
        Self { format: None, page_size: 1, scale_rule: None, pad_page: true }
    }
}

impl Default for DecodeParams {
    fn default() -> Self {
        Self { format: None, page_size: 1 }
    }
}

fn page(format: Option<CacheFormat>, size: usize) -> Result<Page> {
    Page::new(required("format", format)?, "page_size", size)
}

pub struct EncodeProblem<'a> {
    pub settings: EncodeParams,
    pub page: Page,
    pub rows: Tensor<'a>,
}

impl<'a> EncodeProblem<'a> {
    pub fn output(&self) -> Output {
        let pages = self.rows.shape()[0].div_ceil(self.page.size);
        Output::exact("cache", DType::U8, &[pages, self.page.bytes(self.settings.pad_page)])
            .along(&["page", "byte"])
    }
}

pub struct DecodeProblem<'a> {
    pub settings: DecodeParams,
    pub page: Page,
    pub cache: Tensor<'a>,
}

impl<'a> DecodeProblem<'a> {
    pub fn output(&self) -> Output {
        let shape = [self.cache.shape()[0] * self.page.size, self.page.format.layout().width];
        Output::exact("rows", DType::F32, &shape).along(&["slot", "channel"])
    }
}

const ENCODE_CONFUSIONS: &[Confusion] = &[
    Confusion::new("scale-rule-amax", "follows the `scale_rule` amax", |call| {
        call.set("scale_rule", "amax")
    }),
    Confusion::new("scale-rule-pow2", "follows the `scale_rule` pow2", |call| {
        call.set("scale_rule", "pow2")
    }),
    Confusion::new(
        "scale-rule-pow2-min-scale",
        "follows the `scale_rule` pow2_min_scale",
        |call| call.set("scale_rule", "pow2_min_scale"),
    ),
    Confusion::new("scale-rule-pow2-min-amax", "follows the `scale_rule` pow2_min_amax", |call| {
        call.set("scale_rule", "pow2_min_amax")
    }),
];
