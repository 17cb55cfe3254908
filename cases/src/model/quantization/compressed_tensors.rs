//! The method `compressed-tensors`: groups of modules, each with a scheme for weights and activations.

use anyhow::{Context, Result, bail, ensure};
use kernproof_reference::Params;

use super::methods::{block, integer_type};
use super::modules::{Modules, Star};
use super::{Cells, Format, Packed, Quantization, Scaling, stored};
use crate::model::config::Config;

const EVERY_PRODUCT: &str = "Linear";

pub fn read(own: &Config) -> Result<Quantization> {
    let is_dense = !own.has("sparsity_config.format") || own.is("sparsity_config.format", "dense");
    ensure!(is_dense, "sparse weights (`sparsity_config`) are not understood");
    let mut read = Quantization::uniform(Ok(Format::Float));
    read.includes_head = true;
    read.cache = cache(own);
    read.has_rotations = own.has("transform_config.config_groups");
    let groups: Params = own.typed(&["config_groups"])?.context("`config_groups` is missing")?;
    for group in groups.into_values() {
        let group = Config::part(group, "config_groups.*.")?;
        let targets: Vec<String> =
            group.typed(&["targets"])?.context("a group has no `targets`")?;
        require_no_classes(&targets)?;
        let format = stored(format(&group));
        if targets.iter().any(|target| target == EVERY_PRODUCT) {
            read.otherwise = format.clone();
        }
        read.rules.push((Modules::new(&targets, Star::Wildcard).context("`targets`")?, format));
    }
    require_no_classes(&own.typed::<Vec<String>>(&["ignore"])?.unwrap_or_default())?;
    read.ignoring(own, &["ignore"], Star::Wildcard)
}

/// A list may name modules by their Python class, which a config does not reveal.
fn require_no_classes(entries: &[String]) -> Result<()> {
    let is_class = |entry: &&String| entry.starts_with(|c: char| c.is_ascii_uppercase());
    match entries
        .iter()
        .filter(is_class)
        .find(|class| ![EVERY_PRODUCT, "Embedding"].contains(&class.as_str()))
    {
        Some(class) => bail!("it is not known which modules have the class {class:?}"),
        None => Ok(()),
    }
}

/// Model Optimizer writes this key too.
pub fn cache(own: &Config) -> Option<Result<(), String>> {
    let is_fp8 = own.is("kv_cache_scheme.type", "float") && own.is("kv_cache_scheme.num_bits", 8);
    let is_by_tensor =
        !own.has("kv_cache_scheme.strategy") || own.is("kv_cache_scheme.strategy", "tensor");
    let why = "`kv_cache_scheme` is understood only as FP8 with one scale";
    own.has("kv_cache_scheme")
        .then(|| if is_fp8 && is_by_tensor { Ok(()) } else { Err(why.to_owned()) })
}

/// The keys that weights and activations have in common.
struct Scheme {
    kind: String,
    bits: usize,
    strategy: String,
    group: Option<usize>,
    is_symmetric: bool,
    is_dynamic: bool,
}

impl Scheme {
    fn read(group: &Config, name: &str) -> Result<Option<Self>> {
        if !group.has(name) {
            return Ok(None);
        }
        let key = |key: &str| format!("{name}.{key}");
        let size = if group.is(&key("group_size"), -1) {
            None
        } else {
            group.size(&[&key("group_size")])?
        };
        Ok(Some(Self {
            kind: group.word(&key("type"), "int")?,
            bits: group.required(&[&key("num_bits")])?,
            strategy: group
                .word(&key("strategy"), if size.is_some() { "group" } else { "tensor" })?,
            group: size,
            is_symmetric: group.flag(&key("symmetric"))?.unwrap_or(true),
            is_dynamic: group.is(&key("dynamic"), true),
        }))
    }

    /// The name of a format whose small blocks have a scale in 8 bits.
    fn block_floats(&self) -> Option<&'static str> {
        match (self.kind.as_str(), self.bits, self.group) {
            ("float", 4, Some(16)) => Some("nvfp4"),
            ("float", 4, Some(32)) => Some("mxfp4"),
            ("float", 8, Some(32)) => Some("mxfp8"),
            _ => None,
        }
    }

    fn describe(&self) -> String {
        let Self { kind, bits, strategy, is_symmetric, .. } = self;
        let symmetry = if *is_symmetric { "" } else { ", asymmetric" };
        format!("{kind:?} of {bits} bits by {strategy:?}{symmetry}")
    }
}

fn format(group: &Config) -> Result<Format> {
    ensure!(!group.has("output_activations"), "`output_activations` is not understood");
    let weights = Scheme::read(group, "weights")?.context("a group has no `weights`")?;
    let inputs = Scheme::read(group, "input_activations")?;
    let format = if let Some(name) = weights.block_floats() {
        block_floats(name, inputs.as_ref())
    } else if weights.kind == "int" {
        let is_reordered = [true.into(), "group".into(), "dynamic".into()];
        let is_reordered = is_reordered
            .into_iter()
            .any(|how: serde_json::Value| group.is("weights.actorder", how));
        integers(&weights, inputs.as_ref(), is_reordered)?
    } else {
        fp8(&weights, inputs.as_ref(), block(group, "weights.block_structure")?)
    };
    format.with_context(|| {
        let inputs = inputs.map(|inputs| format!(" with activations in {}", inputs.describe()));
        format!(
            "no operation describes weights in {}{}",
            weights.describe(),
            inputs.unwrap_or_default()
        )
    })
}

fn block_floats(weights: &'static str, inputs: Option<&Scheme>) -> Option<Format> {
    let activations = inputs.map_or(Some("float"), Scheme::block_floats)?;
    let is_pair =
        ["float", weights].contains(&activations) || (weights, activations) == ("mxfp4", "mxfp8");
    let packing = (weights == "nvfp4").then_some("compressed_tensors");
    is_pair.then(|| Format::Packed(Packed { packing, ..Packed::floats(weights, activations) }))
}

fn integers(
    weights: &Scheme,
    inputs: Option<&Scheme>,
    is_reordered: bool,
) -> Result<Option<Format>> {
    let group = match weights.strategy.as_str() {
        "channel" => None,
        "group" if weights.group.is_some() => weights.group,
        _ => return Ok(None),
    };
    let activations =
        match inputs {
            None => "float",
            Some(Scheme {
                kind, bits: 8, strategy, is_symmetric: true, is_dynamic: true, ..
            }) if kind == "int" && strategy == "token" => "int8",
            Some(_) => return Ok(None),
        };
    Ok(Some(Format::Packed(Packed {
        has_zero_points: !weights.is_symmetric,
        has_act_order: is_reordered && group.is_some(),
        // Beside quantized activations, the codes are stored one to a byte.
        packing: inputs.is_none().then_some("compressed_tensors"),
        activations,
        ..Packed::integers(integer_type(weights.bits)?, group)
    })))
}

fn fp8(weights: &Scheme, inputs: Option<&Scheme>, block: Option<Cells>) -> Option<Format> {
    let is_fp8 =
        |scheme: &&Scheme| scheme.kind == "float" && scheme.bits == 8 && scheme.is_symmetric;
    let cells = match Some(weights).filter(is_fp8)?.strategy.as_str() {
        "tensor" => Cells::Tensor,
        "channel" => Cells::Channel,
        "block" => block?,
        _ => return None,
    };
    let Some(inputs) = inputs else { return Some(Format::fp8(cells, None)) };
    let scaling = match (Some(inputs).filter(is_fp8)?.strategy.as_str(), inputs.is_dynamic, cells) {
        ("group", true, Cells::Block([_, columns])) if inputs.group == Some(columns) => {
            Scaling::Group
        }
        (_, _, Cells::Block(_)) => return None,
        ("token", true, _) => Scaling::Token,
        ("tensor", true, _) => Scaling::Tensor,
        ("tensor", false, _) => Scaling::Static,
        _ => return None,
    };
    Some(Format::fp8(cells, Some(scaling)))
}
