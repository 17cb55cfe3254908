//! `mla_cache_encode`, `mla_cache_decode` and `mla_page_bytes`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bind::{Binder, FLOAT_OR_E4M3, read_finite};
use crate::confusion::Confusion;
use crate::mla::{CacheFormat, Page, ScaleRule};
use crate::operation::{parse_params, required, to_params};
use crate::plain::Question;
use crate::{DType, Element, Expected, Inputs, Operation, Output, Params, Result, Rule, Tensor};

pub(crate) const ENCODE: Operation = Operation {
    name: "mla_cache_encode",
    inputs: &["rows"],
    outputs: &["cache"],
    signature: |params, inputs| {
        let problem = Encode::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, _| Ok(vec![Encode::bind(params, inputs)?.expect()?]),
    confusions: &[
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
        Confusion::new(
            "scale-rule-pow2-min-amax",
            "follows the `scale_rule` pow2_min_amax",
            |call| call.set("scale_rule", "pow2_min_amax"),
        ),
    ],
    ..Operation::with_settings::<EncodeSettings>()
};

pub(crate) const DECODE: Operation = Operation {
    name: "mla_cache_decode",
    inputs: &["cache"],
    outputs: &["rows"],
    signature: |params, inputs| {
        let problem = Decode::bind(params, inputs)?;
        Ok((to_params(&problem.settings), vec![problem.output()]))
    },
    expect: |params, inputs, _| Ok(vec![Decode::bind(params, inputs)?.expect()?]),
    ..Operation::with_settings::<DecodeSettings>()
};

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EncodeSettings {
    /// Required.
    pub format: Option<CacheFormat>,
    /// P, the rows in a page.
    pub page_size: usize,
    /// Null is the format's own.
    pub scale_rule: Option<ScaleRule>,
    /// Pads a page of `v4_fp8` to a multiple of 576 bytes.
    pub pad_page: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DecodeSettings {
    /// Required.
    pub format: Option<CacheFormat>,
    /// P, the rows in a page.
    pub page_size: usize,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct PageBytes {
    /// Required.
    format: Option<CacheFormat>,
    /// The rows in a page.
    page_size: usize,
    /// Pads a page of `v4_fp8` to a multiple of 576 bytes.
    pad_page: bool,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct Size {
    bytes: usize,
}

impl Default for EncodeSettings {
    fn default() -> Self {
        Self { format: None, page_size: 1, scale_rule: None, pad_page: true }
    }
}

impl Default for DecodeSettings {
    fn default() -> Self {
        Self { format: None, page_size: 1 }
    }
}

impl Default for PageBytes {
    fn default() -> Self {
        Self { format: None, page_size: 1, pad_page: true }
    }
}

impl Question for PageBytes {
    type Answer = Size;

    fn answer(&self) -> Result<Size> {
        Ok(Size { bytes: page(self.format, self.page_size)?.bytes(self.pad_page) })
    }
}

fn page(format: Option<CacheFormat>, size: usize) -> Result<Page> {
    Page::new(required("format", format)?, "page_size", size)
}

pub struct Encode<'a> {
    pub settings: EncodeSettings,
    pub page: Page,
    pub rows: Tensor<'a>,
}

impl<'a> Encode<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let mut settings: EncodeSettings = parse_params(params)?;
        let page = page(settings.format, settings.page_size)?;
        settings.scale_rule = page.format.scale_rule(settings.scale_rule)?;
        let mut binder = Binder::new(inputs, ENCODE.inputs)?;
        binder.define("D", page.format.layout().width, &format!("`format` {}", page.format));
        Ok(Self { settings, page, rows: binder.required("rows", FLOAT_OR_E4M3, &["T", "D"])? })
    }

    pub fn output(&self) -> Output {
        let pages = self.rows.shape()[0].div_ceil(self.page.size);
        Output::exact("cache", DType::U8, &[pages, self.page.bytes(self.settings.pad_page)])
            .along(&["page", "byte"])
    }

    fn expect(&self) -> Result<Expected> {
        let (output, size, width) = (self.output(), self.page.size, self.rows.view.width());
        Expected::all_rows(&output, Rule::Exact, |page, elements| {
            let (mut bytes, mut values) = (vec![0; elements.len()], vec![0.0; width]);
            for slot in page * size..self.rows.shape()[0].min((page + 1) * size) {
                read_finite("rows", self.rows, slot * width, &mut values)?;
                self.page.encode(self.settings.scale_rule, &values, (&mut bytes, slot % size));
            }
            elements.iter_mut().zip(bytes).for_each(|(x, byte)| *x = Element::exact(byte.into()));
            Ok(())
        })
    }
}

pub struct Decode<'a> {
    pub settings: DecodeSettings,
    pub page: Page,
    pub cache: Tensor<'a>,
}

impl<'a> Decode<'a> {
    pub fn bind(params: &Params, inputs: &Inputs<'a>) -> Result<Self> {
        let settings: DecodeSettings = parse_params(params)?;
        let page = page(settings.format, settings.page_size)?;
        Ok(Self {
            settings,
            page,
            cache: page.bind(&Binder::new(inputs, DECODE.inputs)?, "cache")?,
        })
    }

    pub fn output(&self) -> Output {
        let shape = [self.cache.shape()[0] * self.page.size, self.page.format.layout().width];
        Output::exact("rows", DType::F32, &shape).along(&["slot", "channel"])
    }

    fn expect(&self) -> Result<Expected> {
        Expected::all_rows(&self.output(), Rule::Values, |slot, elements| {
            let mut values = vec![0.0; elements.len()];
            self.page.decode(self.page.locate(self.cache, slot), &mut values);
            elements.iter_mut().zip(values).for_each(|(x, value)| *x = Element::exact(value));
            Ok(())
        })
    }
}
