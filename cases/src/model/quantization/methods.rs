//! The methods that give all of their modules one format: FP8, MXFP4, GPTQ and AWQ.

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::Params;

use super::modules::{Modules, Star};
use super::{Cells, Format, Fp8, Packed, Quantization, Scaling};
use crate::model::config::Config;

const IGNORED: [&str; 2] = ["modules_to_not_convert", "ignored_layers"];

pub fn fp8(own: &Config, config: &Config) -> Result<Quantization> {
    let cells = block(own, "weight_block_size")?.unwrap_or(Cells::Tensor);
    let activations = match (own.word("activation_scheme", "dynamic")?.as_str(), cells) {
        ("dynamic", Cells::Block(_)) => Scaling::Group,
        ("dynamic", _) => Scaling::Tensor,
        ("static", Cells::Tensor) => Scaling::Static,
        (other, _) => {
            bail!("the `activation_scheme` {other:?} is not understood with these weights")
        }
    };
    own.one_of("fmt", &["e4m3", "float8_e4m3fn"])?;
    own.one_of("store_dtype", &["fp8"])?;
    let has_pow2_scales = own.one_of("scale_fmt", &["float", "ue8m0"])? == "ue8m0";
    let format = Format::Fp8(Fp8 { cells, activations: Some(activations), has_pow2_scales });
    let mut read = Quantization::uniform(Ok(format));
    if has_pow2_scales {
        // Only some engines round the scales of an expert's activations too.
        read.experts = vec![Ok(Format::fp8(cells, Some(activations))), read.otherwise.clone()];
    }

    let source = if own.has("expert_dtype") { own } else { config };
    let usual = if config.is_of("deepseek_v4") { ["fp4", "fp8"] } else { ["fp8", "fp4"] };
    if source.one_of("expert_dtype", &usual)? == "fp4" {
        // Engines quantize the activations where the GPU can multiply them, and otherwise do not.
        let formats = ["float", "mxfp8"].map(|activations| Packed::floats("mxfp4", activations));
        read.experts = formats.map(|packed| Ok(Format::Packed(packed))).into();
    }
    read.ignoring(own, &IGNORED, Star::Repeats)
}

/// This method quantizes only the experts.
pub fn mxfp4(own: &Config) -> Result<Quantization> {
    let experts = vec![Ok(Format::Packed(Packed::floats("mxfp4", "float")))];
    Quantization { experts, ..Quantization::uniform(Ok(Format::Float)) }.ignoring(
        own,
        &IGNORED,
        Star::Repeats,
    )
}

pub fn gptq(own: &Config) -> Result<Quantization> {
    let key = if own.has("checkpoint_format") { "checkpoint_format" } else { "format" };
    let weights = integers(own, &["bits"], &["group_size"])?;
    let format = Format::Packed(Packed {
        has_zero_points: own.flag("sym")? == Some(false),
        has_act_order: own.flag("desc_act")? == Some(true) && weights.group.is_some(),
        packing: Some(own.one_of(key, &["gptq", "gptq_v2"])?),
        ..weights
    });
    let mut read = Quantization::uniform(Ok(format));
    read.includes_head = own.flag("lm_head")? == Some(true);
    let dynamic: Params = own.typed(&["dynamic"])?.unwrap_or_default();
    let (skipped, changed): (Vec<_>, Vec<_>) =
        dynamic.keys().partition(|key| key.starts_with("-:"));
    let why = "the settings that `dynamic` gives this module are not read";
    for (keys, format) in [(skipped, Ok(Format::Float)), (changed, Err(why.to_owned()))] {
        let pattern =
            |key: &String| format!("re:{}", key.trim_start_matches("-:").trim_start_matches("+:"));
        let patterns = Vec::from_iter(keys.into_iter().map(pattern));
        read.rules.push((Modules::new(&patterns, Star::Repeats).context("`dynamic`")?, format));
    }
    if let Some(listed) = own.typed::<Vec<Vec<String>>>(&["modules_in_block_to_quantize"])? {
        let format = std::mem::replace(&mut read.otherwise, Ok(Format::Float));
        read.rules.push((Modules::new(&listed.concat(), Star::Repeats)?, format));
    }
    read.ignoring(own, &IGNORED, Star::Repeats)
}

pub fn awq(own: &Config) -> Result<Quantization> {
    let key = if own.has("version") { "version" } else { "format" };
    own.one_of(key, &["gemm"])?;
    let weights = integers(own, &["bits", "w_bit"], &["group_size", "q_group_size"])?;
    ensure!(weights.weights == "int4", "AWQ is understood only with 4 bits");
    let has_zero_points = own.flag("zero_point")?.unwrap_or(true);
    let format = Format::Packed(Packed { has_zero_points, packing: Some("awq"), ..weights });
    let includes_head = own.flag("lm_head")? == Some(true);
    Quantization { includes_head, ..Quantization::uniform(Ok(format)) }.ignoring(
        own,
        &IGNORED,
        Star::Repeats,
    )
}

/// Symmetric integers, of the bits and in the groups that the first of these keys give.
fn integers(own: &Config, bits: &[&str], group: &[&str]) -> Result<Packed> {
    let is_by_channel = group.iter().any(|key| own.is(key, -1));
    let group = if is_by_channel { None } else { Some(own.required(group)?) };
    Ok(Packed::integers(integer_type(own.required(bits)?)?, group))
}

pub fn integer_type(bits: usize) -> Result<&'static str> {
    match bits {
        4 => Ok("int4"),
        8 => Ok("int8"),
        _ => bail!("no operation describes integer weights of {bits} bits"),
    }
}

pub fn block(own: &Config, key: &str) -> Result<Option<Cells>> {
    match own.counts(key)?.as_deref() {
        None => Ok(None),
        Some(&[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX]) => {
            Ok(Some(Cells::Block([rows, columns])))
        }
        Some(_) => bail!("`{key}` is not two positive numbers"),
    }
}
