//! The format of the files in `catalog/`, one for each family of operations. The build script reads
//! the edits, and the library the rest.

use std::collections::BTreeMap;

use serde::Deserialize;

/// A file has a table for each operation.
pub type CatalogFile = BTreeMap<String, Entries>;

/// Edits of the `cpu` kernels, by class and description. An edit is three strings: the place
/// (`module::function`), an expression there, and its replacement, in which `$` is the expression.
/// An entry may hold several edits.
pub type Edits = BTreeMap<String, BTreeMap<String, Vec<String>>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(dead_code, reason = "the build script and the library each read some of the fields")]
pub struct Entries {
    /// The modules and functions of this operation's `cpu` kernel. Each comparison, `+ 1`, `- 1` and
    /// `div_ceil` in them becomes a mutant. A function that is named goes before its module.
    pub off_by_one: Vec<String>,
    /// Functions in those modules that compute nothing, and get no such mutants.
    pub no_kernel: Vec<String>,
    /// Edits that every mutant and honest variant has.
    pub base: Edits,
    /// Our models of reported faults. `reports.toml` has their sources. Those that only misread a
    /// call are in `misread.rs` and `planners.rs`.
    pub reported: Edits,
    /// Scales dropped or doubled, other roundings, swapped indices and narrowed sums. Those of the
    /// class `declared` have less error than the default precision allows, so they declare f32.
    pub systematic: Edits,
    /// The mutants whose fault is a precision, by description, each with the declarations that may be
    /// offered for it. No other mutant may be offered one.
    pub precision: BTreeMap<String, Vec<toml::Table>>,
    /// Legal implementations, which no case may accuse. A class that is named after a flag of the
    /// precision, such as `int8_activations`, declares that flag.
    pub honest: Edits,
    /// The kernel whose error a peer's pass rule takes as its yardstick.
    pub eager: Edits,
    pub misread: Misreadings,
    /// Patches of the CUDA source, by description.
    pub cuda: BTreeMap<String, Patch>,
    /// Proofs that a mutant is right on every input, by its description. It still meets the smoke
    /// cases, and a catch there would disprove the entry.
    pub equivalent: BTreeMap<String, String>,
}

/// What a kernel may overlook in the description of its operation. Parameters that set shapes or
/// types are not listed, since a kernel that ignored one could not run.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Misreadings {
    /// Each parameter counts as its default, and each optional input as absent.
    pub ignored: Vec<String>,
    /// Each tensor counts as packed.
    pub strides: Vec<String>,
    /// The first tensor gets the strides of the second.
    pub swapped_strides: Vec<[String; 2]>,
    /// Each parameter or input stays that of the first call of a shape.
    pub kept: Vec<String>,
    /// Each parameter, which meets a threshold or a division, counts as one more.
    pub one_more: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Patch {
    pub class: String,
    pub file: String,
    /// This text must occur once in the file.
    pub find: String,
    pub replace: String,
    /// A filter, where trying every case of the operation would only cost time.
    pub cases: Option<String>,
}
