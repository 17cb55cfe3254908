//! The tile sizes of a fused MoE kernel: vLLM's defaults, and which ones Triton can run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::params::within;
use crate::{Params, Result, typed};

/// An entry of a tuned config. Other keys are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Tiles {
    /// Tokens in a tile.
    #[serde(rename = "BLOCK_SIZE_M")]
    pub m: usize,
    /// Weight rows in a tile.
    #[serde(rename = "BLOCK_SIZE_N")]
    pub n: usize,
    /// The depth of a tile.
    #[serde(rename = "BLOCK_SIZE_K")]
    pub k: usize,
    /// The number of tiles of tokens that are taken side by side.
    #[serde(rename = "GROUP_SIZE_M", default = "one")]
    pub group: usize,
    #[serde(rename = "num_warps")]
    pub warps: usize,
    #[serde(rename = "num_stages")]
    pub stages: usize,
}

fn one() -> usize {
    1
}

/// The types that files are named after. bf16 and f16 have none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileType {
    Fp8W8a8,
    Fp8W8a16,
    Float32,
}

/// What tiles are tuned for, beside the sizes and the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operands {
    pub dtype: Option<FileType>,
    pub block_shape: Option<[usize; 2]>,
}

impl Tiles {
    pub fn of(entry: &Params) -> Result<Self> {
        typed::decode::<Self>(entry)?.validated()
    }

    pub(crate) fn validated(self) -> Result<Self> {
        let Self { m, n, k, group, warps, stages } = self;
        for (name, size) in [
            ("BLOCK_SIZE_M", m),
            ("BLOCK_SIZE_N", n),
            ("BLOCK_SIZE_K", k),
            ("GROUP_SIZE_M", group),
            ("num_warps", warps),
        ] {
            within(name, size, 1..=1 << 16)?;
        }
        within("num_stages", stages, 0..=1 << 16).map(|_| self)
    }

    /// What vLLM takes without a file.
    pub fn untuned(tokens: usize, experts: usize, operands: Operands) -> Self {
        let step = |steps: &[(usize, usize)], beyond| {
            steps.iter().find(|step| tokens <= step.0).map_or(beyond, |step| step.1)
        };
        match operands.block_shape.filter(|_| operands.is_fp8()) {
            Some([rows, depth]) => Self {
                m: step(&[(64, 16)], 64),
                n: if rows % 64 == 0 { step(&[(8, 64)], rows) } else { rows },
                k: depth,
                group: step(&[(16, 1)], 32),
                warps: 4,
                stages: if rows % 64 == 0 { step(&[(4, 4)], 3) } else { 3 },
            },
            None => Self {
                m: step(&[(32, 16), (96, 32), (512, 64)], 128),
                n: step(&[(64, 64)], 128),
                k: if operands.is_fp8() { 128 } else { step(&[(64, 128)], 64) },
                group: if tokens / experts > 128 { 16 } else { 1 },
                warps: step(&[(128, 4)], 8),
                stages: step(&[(32, 4)], 3),
            },
        }
    }

    pub fn effective_k(&self, operands: Operands) -> usize {
        operands.block_shape.into_iter().flatten().fold(self.k, usize::min)
    }

    /// A model of what Triton 3.9 allocates.
    pub fn shared_bytes(&self, operands: Operands, sm: u32) -> usize {
        // From 64 tokens a tile on, the products run asynchronously and hold one more copy.
        let copies = if (90..120).contains(&sm) && self.m >= 64 {
            self.stages
        } else {
            self.stages.saturating_sub(1).max(1)
        };
        let element = match operands.dtype {
            Some(FileType::Fp8W8a8) => 1,
            Some(FileType::Float32) => 4,
            _ => 2,
        };
        copies * (self.m + self.n) * self.effective_k(operands) * element
    }

    /// Why Triton's kernel cannot run with these tiles, if it cannot.
    pub fn illegality(&self, operands: Operands, sm: u32, shared_limit: usize) -> Option<String> {
        let k = self.effective_k(operands);
        let bytes = self.shared_bytes(operands, sm);
        let least = if operands.is_fp8() { 32 } else { 16 };
        let sizes = [
            ("BLOCK_SIZE_M", self.m),
            ("BLOCK_SIZE_N", self.n),
            ("BLOCK_SIZE_K", k),
            ("num_warps", self.warps),
        ];
        let block = operands.block_shape.map_or(k, |shape| shape[1]);
        Some(match sizes.iter().find(|(_, size)| !size.is_power_of_two()) {
            Some((name, size)) => format!("`{name}` comes to {size}, which is no power of two"),
            None if k < least => format!("`BLOCK_SIZE_K` comes to {k}; the least is {least}"),
            None if !block.is_multiple_of(k) => {
                format!("a K tile of {k} would span two scales in blocks of {block}")
            }
            None if operands.is_fp8() && sm < 89 => "FP8 needs SM 8.9".to_owned(),
            None if bytes > shared_limit => format!(
                "the tiles take {bytes} bytes of shared memory, and there are {shared_limit}"
            ),
            None => return None,
        })
    }
}

/// The shared memory that a block can have, where it is known.
pub fn shared_limit(sm: u32) -> Option<usize> {
    match sm {
        80 | 87 => Some(166_912),
        86 | 89 | 120..130 => Some(101_376),
        90 | 100..120 => Some(232_448),
        _ => None,
    }
}

impl Operands {
    /// A block shape with a 0 in it counts as none.
    pub fn new(dtype: Option<FileType>, block_shape: Option<[usize; 2]>) -> Self {
        Self { dtype, block_shape: block_shape.filter(|shape| !shape.contains(&0)) }
    }

    fn is_fp8(self) -> bool {
        self.dtype == Some(FileType::Fp8W8a8)
    }
}
