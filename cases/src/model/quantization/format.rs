//! How the weights of one module are stored, and what its activations are quantized to.

#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    Float,
    Fp8(Fp8),
    Packed(Packed),
}

/// A format, or why the checkpoint's is not understood.
pub type Stored = Result<Format, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Fp8 {
    pub cells: Cells,
    /// Without this, activations keep their 16 bits.
    pub activations: Option<Scaling>,
    pub has_pow2_scales: bool,
}

/// Which weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cells {
    Block([usize; 2]),
    Channel,
    Tensor,
}

/// Which activations share a scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// Those of one token that meet one block of weights.
    Group,
    Token,
    Tensor,
    /// All of them, under a scale that the checkpoint holds.
    Static,
}

/// A format of `linear`. The names are the values of that operation's parameters.
#[derive(Clone, Debug, PartialEq)]
pub struct Packed {
    pub weights: &'static str,
    /// The columns that share a scale, if that is not a whole row.
    pub group: Option<usize>,
    pub has_zero_points: bool,
    pub has_act_order: bool,
    /// The checkpoint's layout, if it is not the plain one.
    pub packing: Option<&'static str>,
    pub activations: &'static str,
}

impl Format {
    pub fn fp8(cells: Cells, activations: Option<Scaling>) -> Self {
        Self::Fp8(Fp8 { cells, activations, has_pow2_scales: false })
    }

    pub fn describe(&self, dtype: &str) -> String {
        match self {
            Self::Float => dtype.to_owned(),
            Self::Fp8(Fp8 { cells, activations, .. }) => {
                let mode = if activations.is_some() { "W8A8" } else { "W8A16" };
                match cells {
                    Cells::Block([rows, columns]) => {
                        format!("FP8 {mode} in blocks of {rows} x {columns}")
                    }
                    Cells::Channel => format!("FP8 {mode} by channel"),
                    Cells::Tensor => format!("FP8 {mode} by tensor"),
                }
            }
            Self::Packed(packed) => match packed.activations {
                "float" => packed.describe_weights(),
                other => format!("{} with {other} activations", packed.describe_weights()),
            },
        }
    }
}

impl Cells {
    /// The `block_shape` that gives these cells in a matrix of this shape.
    pub fn shape(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        match self {
            Self::Block(shape) => shape,
            Self::Channel => [1, columns],
            Self::Tensor => [rows, columns],
        }
    }
}

impl Scaling {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Group => "by group",
            Self::Token => "by token",
            Self::Tensor => "by tensor",
            Self::Static => "with a static scale",
        }
    }
}

impl Packed {
    /// `mxfp4`, `mxfp8` or `nvfp4`, whose blocks have a fixed size.
    pub fn floats(weights: &'static str, activations: &'static str) -> Self {
        let group = Some(if weights == "nvfp4" { 16 } else { 32 });
        Self {
            weights,
            group,
            has_zero_points: false,
            has_act_order: false,
            packing: None,
            activations,
        }
    }

    pub fn integers(weights: &'static str, group: Option<usize>) -> Self {
        Self { group, ..Self::floats(weights, "float") }
    }

    pub fn is_integer(&self) -> bool {
        self.weights.starts_with("int")
    }

    pub fn describe_weights(&self) -> String {
        let mut words = self.weights.to_owned();
        match self.group {
            _ if !self.is_integer() => {}
            Some(group) => words += &format!(" in groups of {group}"),
            None => words += " by channel",
        }
        words += if self.has_zero_points { ", zero points" } else { "" };
        words + if self.has_act_order { ", act-order" } else { "" }
    }
}
