//! vLLM's files of tuned tiles: their names and their content.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::Value;

use super::tiles::Operands;
use crate::error::{refuse, require};
use crate::{Error, Params, Result, typed};

/// What a file's name says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileName {
    pub experts: usize,
    pub width: usize,
    pub device: String,
    pub operands: Operands,
}

/// Batch sizes and their entries, in the order of the file.
#[derive(Debug, Default)]
pub struct TunedFile(pub Vec<(usize, Params)>);

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut device = Vec::from_iter(self.device.chars());
        let is_gap = |c: &char| c.is_whitespace() || *c == '/';
        device.dedup_by(|a, b| is_gap(a) && is_gap(b));
        let device = String::from_iter(device.iter().map(|c| if is_gap(c) { '_' } else { *c }));
        let device =
            if device.split('_').any(|word| word == "H200") { "NVIDIA_H200" } else { &device };
        write!(f, "E={},N={},device_name={device}", self.experts, self.width)?;
        if let Ok(Value::String(dtype)) = serde_json::to_value(self.operands.dtype) {
            write!(f, ",dtype={dtype}")?;
        }
        if let Some([rows, depth]) = self.operands.block_shape {
            write!(f, ",block_shape=[{rows},{depth}]")?;
        }
        f.write_str(".json")
    }
}

impl FileName {
    pub fn parse(name: &str) -> Result<Self> {
        let fields = || {
            let rest = name.strip_suffix(".json")?.strip_prefix("E=")?;
            let (rest, block) = rest
                .split_once(",block_shape=")
                .map_or((rest, None), |(rest, block)| (rest, Some(block)));
            let (rest, dtype) = rest
                .split_once(",dtype=")
                .map_or((rest, None), |(rest, dtype)| (rest, Some(dtype)));
            let (sizes, device) = rest.split_once(",device_name=")?;
            let (experts, width) = sizes.split_once(",N=")?;
            Some((
                experts.parse().ok()?,
                width.parse().ok()?,
                device,
                dtype,
                block.map(serde_json::from_str).transpose().ok()?,
            ))
        };
        let Some((experts, width, device, dtype, block_shape)) = fields() else {
            refuse!(
                "the name must have the form E=256,N=512,device_name=NAME[,dtype=TYPE][,block_shape=[128,128]].json"
            )
        };
        let dtype = typed::decode(Value::from(dtype))
            .map_err(|cause| Error::new(format!("`dtype` in the name: {cause}")))?;
        let parsed = Self {
            experts,
            width,
            device: device.to_owned(),
            operands: Operands::new(dtype, block_shape),
        };
        require!(
            parsed.to_string() == name,
            "no lookup would find this name; it would ask for {parsed}"
        );
        Ok(parsed)
    }
}

impl TunedFile {
    pub fn parse(text: &str) -> Result<Self> {
        require!(
            !text.starts_with('\u{feff}'),
            "it starts with a byte-order mark, which vLLM cannot read"
        );
        let mut reader = serde_json::Deserializer::from_str(text);
        let pairs = reader.deserialize_map(InOrder).and_then(|pairs| reader.end().map(|()| pairs));
        let mut entries: Vec<(usize, Params)> = Vec::new();
        for (key, value) in
            pairs.map_err(|cause| Error::new(format!("not a JSON object: {cause}")))?
        {
            match (key.parse(), value) {
                _ if key == "triton_version" => {}
                (Ok(batch), _) if entries.iter().any(|entry| entry.0 == batch) => {
                    refuse!("batch size {batch} has two entries")
                }
                (Ok(batch), Value::Object(entry)) => entries.push((batch, entry)),
                (Ok(_), _) => refuse!("the entry of batch size {key} is not an object"),
                (Err(_), _) => refuse!("key `{key}` is not a batch size"),
            }
        }
        Ok(Self(entries))
    }

    /// The entry whose batch size is nearest. Of two that are equally near, it takes the first in
    /// the file.
    pub fn nearest(&self, tokens: usize) -> Option<&(usize, Params)> {
        self.0.iter().min_by_key(|(batch, _)| batch.abs_diff(tokens))
    }
}

/// Reads an object's pairs as they stand.
struct InOrder;

impl<'de> Visitor<'de> for InOrder {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("batch sizes and their tiles")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut map: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
