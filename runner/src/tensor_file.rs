//! Safetensors files that hold one call: `in.*` and `out.*` tensors, and JSON under `case`.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use kernproof_reference::call::{Call, Views};
use kernproof_reference::{DType, Memory, Operation, Params, Precision, Scope, typed};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::export_stamp::{self, Stamp};
use crate::files::{self, AtomicFile};
use crate::report::warn;

const FORMAT_VERSION: &str = "1";
const VERSION_KEY: &str = "kernproof_format";
pub const MAX_FILE_MIB: u64 = 4096;
const METADATA_KEYS: [&str; 9] = [
    "case",
    "declare",
    "id",
    "seed",
    "judged_tokens",
    "tight",
    "watched",
    export_stamp::KEY,
    VERSION_KEY,
];

const TYPES: [(DType, Dtype); 11] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::E4M3, Dtype::F8_E4M3),
    (DType::E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::E5M2, Dtype::F8_E5M2),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
];

pub struct TensorFile {
    pub memory: Memory,
    /// The call is valid. Only the outputs that are written in place have views.
    pub call: Call,
    /// The file's `out.*` tensors.
    pub outputs: Views,
    /// The declared precision, and how many tokens are judged.
    pub scope: Scope,
    /// The parameters that the declaration put in the place of the case's.
    pub fixed: Params,
    /// The id and the seed of the case that the file was exported from.
    pub origin: Option<(String, u64)>,
    pub stamp: Option<Stamp>,
    /// The file has a stamp, and its parameters or inputs are no longer those that were stamped.
    pub is_changed: bool,
    /// `watch` saved it from a model, so it may have rows of padding.
    pub is_watched: bool,
}

/// The JSON that names an operation and its parameters.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CaseJson {
    op: String,
    #[serde(default)]
    params: Params,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Declaration {
    precision: Precision,
    fixed: Params,
}

/// What `watch` notes of a call.
#[derive(Deserialize)]
struct Watched {
    /// A token that is judged even if the call is so large that it is sampled.
    focus: Option<usize>,
}

/// A tensor on its way into a file.
pub struct Entry {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

impl TensorFile {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = files::read(path, MAX_FILE_MIB)?;
        let invalid =
            |cause| anyhow!("not a valid safetensors file ({} bytes): {cause}", bytes.len());
        let metadata = SafeTensors::read_metadata(&bytes).map_err(invalid)?.1.metadata().clone();
        let metadata = metadata.unwrap_or_default();
        if let Some(version) =
            metadata.get(VERSION_KEY).filter(|version| *version != FORMAT_VERSION)
        {
            bail!("metadata `{VERSION_KEY}` is {version}; this kernproof reads {FORMAT_VERSION}");
        }
        let case = metadata.get("case").context("the metadata key `case` is missing")?;
        let case =
            || -> Result<CaseJson> { Ok(typed::decode(serde_json::from_str::<Value>(case)?)?) };
        let mut case = case().context("metadata `case`")?;
        let declared = metadata.get("declare").map(|text| declared(text)).transpose();
        let Declaration { precision, fixed } =
            declared.context("metadata `declare`")?.unwrap_or_default();
        let stated_params = case.params.clone();
        case.params.extend(fixed.clone());
        let mut scope = Scope::default();
        let judged_tokens =
            metadata.get("judged_tokens").map(|text| text.parse::<NonZeroUsize>()).transpose();
        scope.max_tokens = judged_tokens.context("metadata `judged_tokens`")?.map(usize::from);
        let is_tight = metadata.get("tight").map(|text| text.parse()).transpose();
        scope.is_tight = is_tight.context("metadata `tight`")?.unwrap_or_default();
        scope.precision = precision;

        let mut memory = Memory::default();
        let mut inputs = Views::new();
        let mut outputs = Views::new();
        let mut tensors = SafeTensors::deserialize(&bytes).map_err(invalid)?.tensors();
        tensors.sort_by(|a, b| a.0.cmp(&b.0));
        for (name, tensor) in tensors {
            let (views, short) = match name.split_once('.') {
                Some(("in", short)) => (&mut inputs, short),
                Some(("out", short)) => (&mut outputs, short),
                _ => bail!("tensor `{name}` starts with neither `in.` nor `out.`"),
            };
            let is_boolean_mask = name == "in.mask" && tensor.dtype() == Dtype::BOOL;
            let stored = if is_boolean_mask { Dtype::U8 } else { tensor.dtype() };
            let dtype = TYPES.iter().find(|pair| pair.1 == stored);
            let dtype = dtype
                .with_context(|| format!("no operation takes `{name}` as {}", tensor.dtype()))?;
            let view = memory.add_bytes(dtype.0, tensor.shape(), tensor.data());
            views.insert(short.to_owned(), view.with_context(|| format!("tensor `{name}`"))?);
        }
        let has_tensors = Operation::named(&case.op)?.has_tensors();
        ensure!(has_tensors, "{} has no tensors; give `eval` a .jsonl file", case.op);
        let call = Call::new(&case.op, &case.params, inputs, &memory)?;
        for key in BTreeSet::from_iter(metadata.keys()) {
            if let Some(hint) = misplaced(key, &call) {
                warn(&format!("{}: the metadata key `{key}` is ignored; {hint}", path.display()));
            }
        }

        let seed = metadata.get("seed").and_then(|seed| seed.parse().ok());
        let origin = metadata.get("id").cloned().zip(seed);
        let stamp = metadata.get(export_stamp::KEY).filter(|text| text.starts_with('{'));
        let stamp =
            stamp.map(|text| Stamp::parse(text)).transpose().context("metadata `export`")?;
        let is_changed = match &stamp {
            Some(stamp) => *stamp != stamp.sealed(&stated_params, &call, &memory)?,
            None => false,
        };
        let watched = metadata.get("watched").map(|text| serde_json::from_str(text)).transpose();
        let watched: Option<Watched> = watched.context("metadata `watched`")?;
        scope.focus = watched.as_ref().and_then(|watched| watched.focus);
        let is_watched = watched.is_some();
        Ok(Self { memory, call, outputs, scope, fixed, origin, stamp, is_changed, is_watched })
    }
}

/// Where a metadata key belongs, if it looks as if it were meant for kernproof. Other programs have
/// keys of their own, such as `format`, which get no warning.
fn misplaced(key: &str, call: &Call) -> Option<String> {
    let lowercase = key.to_lowercase();
    let is_precision =
        schemars::schema_for!(Precision).as_value()["properties"].get(&lowercase).is_some();
    match lowercase.as_str() {
        _ if METADATA_KEYS.contains(&key) => None,
        "op" | "params" => Some("it belongs in the JSON under `case`".into()),
        "precision" | "fixed" => Some("it belongs in the JSON under `declare`".into()),
        name if call.params.contains_key(name) => {
            Some("it belongs in the `params` of `case`".into())
        }
        _ if is_precision => Some("it belongs in the `precision` of `declare`".into()),
        name => {
            let meant = ["declare", "judged_tokens", "params", "precision", "fixed"];
            typed::nearest(name, meant).map(|near| format!("did you mean `{near}`?"))
        }
    }
}

/// Parses either a whole declaration, or the precision alone.
fn declared(text: &str) -> Result<Declaration> {
    let json: Value = serde_json::from_str(text)?;
    let declaration = match json.get("precision").or(json.get("fixed")) {
        Some(_) => typed::decode(json)?,
        None => Declaration { precision: typed::decode(json)?, fixed: Params::new() },
    };
    declaration.precision.validate()?;
    Ok(declaration)
}

/// A declaration on the command line: JSON, or `KEY=VALUE` pairs between commas.
pub fn precision_keys(text: &str) -> Result<Params> {
    let pair = |pair: &str| {
        let (key, value) = pair.split_once('=').context("expected JSON, or KEY=VALUE")?;
        let value = serde_json::from_str(value).unwrap_or_else(|_| json!(value.trim()));
        Ok((key.trim().to_owned(), value))
    };
    let keys: Params = match text.trim_start().starts_with('{') {
        true => serde_json::from_str(text)?,
        false => text.split(',').map(pair).collect::<Result<_>>()?,
    };
    typed::decode::<Precision>(Value::Object(keys.clone()))?.validate()?;
    Ok(keys)
}

/// Copies tensors out of memory, under the names `prefix.*`.
pub fn entries(prefix: &str, views: &Views, memory: &Memory) -> Result<Vec<Entry>> {
    let entry = |(name, view)| {
        let tensor = memory.tensor(view)?;
        let dtype = tensor.dtype();
        let shape = tensor.shape().to_vec();
        Ok(Entry { name: format!("{prefix}.{name}"), dtype, shape, bytes: tensor.to_bytes() })
    };
    views.iter().map(entry).collect()
}

/// Writes a call and its tensors. `notes` are further keys of the metadata.
pub fn write(
    mut file: AtomicFile,
    call: &Call,
    entries: &[Entry],
    notes: &[(&str, String)],
) -> Result<()> {
    let mut metadata = HashMap::from([
        ("case".to_owned(), json!({"op": call.op, "params": call.params}).to_string()),
        (VERSION_KEY.to_owned(), FORMAT_VERSION.to_owned()),
    ]);
    metadata.extend(notes.iter().map(|(key, text)| ((*key).to_owned(), text.clone())));
    let mut tensors = Vec::new();
    for Entry { name, dtype, shape, bytes } in entries {
        let dtype = TYPES.iter().find(|pair| pair.0 == *dtype).context("a type that files lack")?.1;
        tensors.push((name, TensorView::new(dtype, shape.clone(), bytes)?));
    }
    file.write(&safetensors::serialize(tensors, Some(metadata))?)?;
    file.finish()
}
