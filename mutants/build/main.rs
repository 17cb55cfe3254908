//! Copies the source of the `cpu` kernels, and weaves every edit of `catalog/` into the copy behind a
//! switch. So the shipped kernels have no switches, and all mutants take one compilation.

mod operators;
mod weave;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use quote::{format_ident, quote};
use syn::Item;

/// One kernel that differs from `cpu`.
struct Variant {
    family: &'static str,
    op: String,
    class: String,
    what: String,
    edits: Vec<Edit>,
}

/// In the function `at`, every expression that reads like `find` becomes `replace`.
struct Edit {
    at: String,
    find: syn::Expr,
    replace: syn::Expr,
}

/// By operation, class and description: a place, an expression and its replacement, once or more.
type Listed = BTreeMap<String, BTreeMap<String, BTreeMap<String, Vec<String>>>>;

fn main() -> Result<()> {
    let mut modules = modules()?;
    weave::weave(&mut modules, &listed("base")?, |_, edited, _| edited)?;
    let mut variants = Vec::new();
    for family in ["reported", "systematic", "honest", "eager"] {
        variants.extend(listed(family).with_context(|| format!("catalog/{family}.toml"))?);
    }
    variants.extend(operators::variants(&mut modules, &toml::from_str(&catalog("operators")?)?)?);
    weave::weave(
        &mut modules,
        &variants,
        |switch, edited, original| syn::parse_quote!((if crate::switch::is_on(#switch) { #edited } else { #original })),
    )?;

    let root = modules.remove("mod").context("there is no mod.rs")?;
    let inner = modules.iter().map(|(name, items)| {
        let name = format_ident!("{name}");
        quote!(mod #name { use crate::toolbox::*; #(#items)* })
    });
    let rows = variants
        .iter()
        .map(|Variant { family, op, class, what, .. }| quote!([#family, #op, #class, #what]));
    let file = syn::parse2(quote! {
        /// The family, operation, class and description of each switch.
        const SWITCHES: &[[&str; 4]] = &[#(#rows),*];
        #[allow(warnings, clippy::all)]
        pub mod cpu { use crate::toolbox::*; #(#inner)* #(#root)* }
    })?;
    Ok(std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("woven.rs"),
        prettyplease::unparse(&file),
    )?)
}

fn catalog(name: &str) -> Result<String> {
    println!("cargo::rerun-if-changed=catalog/{name}.toml");
    Ok(std::fs::read_to_string(format!("catalog/{name}.toml"))?)
}

/// The items of each file, but for its submodules and tests.
fn modules() -> Result<BTreeMap<String, Vec<Item>>> {
    // `cpu` is a link, which `cargo package` follows. Git on Windows may not have made it one.
    let kernels = if Path::new("cpu").is_dir() { "cpu" } else { "../gpu/src/cpu" };
    println!("cargo::rerun-if-changed={kernels}");
    let mut modules = BTreeMap::new();
    for entry in Path::new(kernels).read_dir()? {
        let path = entry?.path();
        let mut items = syn::parse_file(&std::fs::read_to_string(&path)?)?.items;
        items.retain(|item| !matches!(item, Item::Mod(_)));
        modules.insert(path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), items);
    }
    Ok(modules)
}

fn listed(family: &'static str) -> Result<Vec<Variant>> {
    let mut variants = Vec::new();
    for (op, classes) in toml::from_str::<Listed>(&catalog(family)?)? {
        for (class, entries) in classes {
            for (what, words) in entries {
                let (triples, rest) = words.as_chunks();
                ensure!(
                    rest.is_empty() && !triples.is_empty(),
                    "{op}: {what}: an edit has three parts"
                );
                let edits = triples
                    .iter()
                    .map(edit)
                    .collect::<Result<_>>()
                    .with_context(|| format!("{op}: {what}"))?;
                variants.push(Variant {
                    family,
                    op: op.clone(),
                    class: class.clone(),
                    what,
                    edits,
                });
            }
        }
    }
    Ok(variants)
}

/// In the replacement, `$` is the expression that was found.
fn edit([at, find, replace]: &[String; 3]) -> Result<Edit> {
    let replace = syn::parse_str(&replace.replace('$', &format!("({find})")))?;
    Ok(Edit { at: at.clone(), find: syn::parse_str(find)?, replace })
}
