//! Puts a kernel's source together from its pieces, and reads what it needs from it.

use anyhow::{Context, Result, anyhow};
use include_dir::{Dir, include_dir};
use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
use wgpu::naga::{self, AddressSpace, Module};

use super::arena::Banks;
use super::args::Value;

static SOURCES: Dir = include_dir!("$CARGO_MANIFEST_DIR/shaders");

/// The invocations of a workgroup.
pub const LANES: usize = 64;

pub struct Shader {
    pub source: String,
    pub module: Module,
}

impl Shader {
    pub fn new(kernel: &str, banks: Banks) -> Result<Self> {
        let mut source = memory_functions(banks);
        let mut included = Vec::new();
        for path in ["pieces/entry", kernel] {
            include(path.into(), &mut included, &mut source)?;
        }
        let module = naga::front::wgsl::parse_str(&source)
            .map_err(|error| anyhow!(error.emit_to_string_with_path(&source, kernel)))?;
        // The kernels may need no optional feature. wgpu's own check would not say what is wrong.
        Validator::new(ValidationFlags::all(), Capabilities::empty())
            .validate(&module)
            .map_err(|error| anyhow!(error.emit_to_string_with_path(&source, kernel)))?;
        Ok(Self { source, module })
    }

    pub fn workgroup_bytes(&self) -> u32 {
        let variables = self.module.global_variables.iter().map(|(_, variable)| variable);
        let shared = variables.filter(|variable| variable.space == AddressSpace::WorkGroup);
        shared.map(|variable| self.size_of(variable).next_multiple_of(16)).sum()
    }

    /// The words of the kernel's `Launch`.
    pub fn encode(&self, launch: &Value) -> Result<Vec<u32>> {
        let mut variables = self.module.global_variables.iter().map(|(_, variable)| variable);
        let uniform = variables.find(|variable| variable.space == AddressSpace::Uniform);
        let uniform = uniform.context("the kernel has no arguments")?;
        let mut words = vec![0; self.size_of(uniform) as usize / 4];
        launch.encode(&self.module, uniform.ty, &mut words).map(|()| words)
    }

    fn size_of(&self, variable: &naga::GlobalVariable) -> u32 {
        self.module.types[variable.ty].inner.size(self.module.to_ctx())
    }
}

/// Adds a file once, with the pieces that its `// uses:` line names.
fn include(path: String, included: &mut Vec<String>, source: &mut String) -> Result<()> {
    if included.contains(&path) {
        return Ok(());
    }
    let text = SOURCES.get_file(format!("{path}.wgsl")).and_then(|file| file.contents_utf8());
    let text = text.with_context(|| format!("there is no shader `{path}`"))?;
    included.push(path);
    source.push_str(text);
    let lists = text.lines().filter_map(|line| line.strip_prefix("// uses: "));
    let mut pieces = lists.flat_map(|list| list.split(", "));
    pieces.try_for_each(|piece| include(format!("pieces/{piece}"), included, source))
}

/// Access to the words of the arena, whichever bank holds them.
fn memory_functions(Banks { bytes, count }: Banks) -> String {
    let words = bytes / 4;
    let declare = |bank: usize| {
        let binding = bank + 1;
        let words = "array<atomic<u32>>";
        format!("@group(0) @binding({binding}) var<storage, read_write> bank_{bank}: {words};\n")
    };
    let body = |statement: &str| {
        let in_bank = |bank: usize| {
            let statement = statement.replace("WORD", &format!("&bank_{bank}[word % {words}]"));
            match count {
                1 => statement,
                _ => format!("if word / {words} == {bank} {{ {statement} }}\n"),
            }
        };
        String::from_iter((0..count).map(in_bank))
    };
    let change = |(name, builtin)| {
        let body = body(&format!("{builtin}(WORD, x);"));
        format!("fn {name}_word(word: u32, x: u32) {{ {body} }}\n")
    };
    let changes = [
        ("store", "atomicStore"),
        ("xor", "atomicXor"),
        ("add", "atomicAdd"),
        ("max", "atomicMax"),
    ];
    let load = body("x = atomicLoad(WORD);");
    let load = format!("fn load_word(word: u32) -> u32 {{ var x = 0u; {load} return x; }}\n");
    (0..count).map(declare).chain(changes.map(change)).chain([load]).collect()
}

#[cfg(test)]
pub mod tests {
    use rayon::prelude::*;

    use super::*;

    #[test]
    fn every_kernel_is_valid_without_optional_features_and_fits_32_kib() {
        check_each_kernel(|shader| {
            anyhow::ensure!(shader.workgroup_bytes() <= 32 << 10, "it shares too much memory");
            Ok(())
        });
    }

    pub fn check_each_kernel(check: fn(Shader) -> Result<()>) {
        let kernels = SOURCES.files().filter_map(|file| file.path().file_stem()?.to_str());
        let kernels = Vec::from_iter(kernels);
        assert!(kernels.contains(&"attention"));
        let fault = |kernel| {
            let outcome = Shader::new(kernel, Banks { bytes: 1 << 27, count: 2 }).and_then(check);
            outcome.err().map(|fault| format!("{kernel}: {fault:#}"))
        };
        let faults: Vec<_> = kernels.into_par_iter().filter_map(fault).collect();
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}
