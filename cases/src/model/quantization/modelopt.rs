//! The method `modelopt`: one algorithm of NVIDIA's Model Optimizer, or one for each module.

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::Params;

use super::modules::{Modules, Star};
use super::{Cells, Format, Packed, Quantization, Scaling, Stored, compressed_tensors, stored};
use crate::model::config::Config;

const MAX_FORMATS: usize = 64;

pub fn read(own: &Config) -> Result<Quantization> {
    // The file `hf_quant_config.json` has its settings one level down.
    let inner = own.typed(&["quantization"])?.map(|inner| Config::part(inner, "quantization."));
    let own = &inner.transpose()?.unwrap_or(own.clone());
    let groups: Params = own.typed(&["config_groups"])?.unwrap_or_default();
    let is_weight_only =
        !groups.is_empty() && groups.values().all(|group| group["input_activations"].is_null());

    let mut read = match own.word("quant_algo", "")?.as_str() {
        "mixed_precision" => mixed(own)?,
        "nvfp4" if is_weight_only => Quantization::uniform(stored(nvfp4(own, "float"))),
        _ => Quantization::uniform(stored(format(own))),
    };
    read.includes_head = true;
    read.cache = match own.word("kv_cache_quant_algo", "none")?.as_str() {
        "none" => compressed_tensors::cache(own),
        "fp8" => Some(Ok(())),
        other => Some(Err(format!("no cases are derived for the `kv_cache_quant_algo` {other:?}"))),
    };
    read.ignoring(own, &["ignore", "exclude_modules"], Star::Wildcard)
}

fn mixed(own: &Config) -> Result<Quantization> {
    let layers: Params =
        own.typed(&["quantized_layers"])?.context("`quantized_layers` is missing")?;
    let mut lists: Vec<(Vec<String>, Stored)> = Vec::new();
    for (name, settings) in layers {
        let format = stored(format(&Config::part(settings, "quantized_layers.*.")?));
        match lists.iter_mut().find(|(_, known)| *known == format) {
            Some((names, _)) => names.push(name),
            None => lists.push((vec![name], format)),
        }
        ensure!(
            lists.len() <= MAX_FORMATS,
            "`quantized_layers` has more than {MAX_FORMATS} formats"
        );
    }
    let mut read = Quantization::uniform(Ok(Format::Float));
    for (names, format) in lists {
        read.rules
            .push((Modules::new(&names, Star::Wildcard).context("`quantized_layers`")?, format));
    }
    Ok(read)
}

fn format(own: &Config) -> Result<Format> {
    Ok(match own.word("quant_algo", "")?.to_uppercase().as_str() {
        "FP8" => Format::fp8(Cells::Tensor, Some(Scaling::Static)),
        "W8A16_FP8" => Format::fp8(Cells::Tensor, None),
        "FP8_PER_CHANNEL_PER_TOKEN" => Format::fp8(Cells::Channel, Some(Scaling::Token)),
        // Engines serve these with activations that they quantize in groups.
        "FP8_PB_WO" | "FP8_BLOCK_SCALES" => {
            Format::fp8(Cells::Block([128, 128]), Some(Scaling::Group))
        }
        "NVFP4" => nvfp4(own, "nvfp4")?,
        "W4A16_NVFP4" => nvfp4(own, "float")?,
        "MXFP8" => Format::Packed(Packed::floats("mxfp8", "mxfp8")),
        "INT8_PB_WO" => {
            Format::Packed(Packed::integers("int8", Some(own.required(&["group_size"])?)))
        }
        other => bail!("the `quant_algo` {other:?} is not understood"),
    })
}

fn nvfp4(own: &Config, activations: &'static str) -> Result<Format> {
    let packed = Packed::floats("nvfp4", activations);
    let group = own.size(&["group_size"])?;
    ensure!(group.is_none() || group == packed.group, "NVFP4 is understood only in groups of 16");
    Ok(Format::Packed(packed))
}
