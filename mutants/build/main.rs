//! Copies the source of the `cpu` kernels, and weaves every edit of `catalog/` into the copy behind a
//! switch. So the shipped kernels have no switches, and all mutants take one compilation.

#[path = "../src/catalog_file.rs"]
#[allow(dead_code, reason = "the library reads the other fields")]
mod catalog_file;
mod operators;
mod weave;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use quote::{format_ident, quote};
use syn::Item;

use catalog_file::{CatalogFile, Edits, Entries};

const KERNELS: &str = "../gpu/src/cpu";

/// One kernel that differs from `cpu`.
struct Variant {
    kind: &'static str,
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

fn main() -> Result<()> {
    let files = catalog_files()?;
    let catalog = parse(&files)?;
    let mut modules = modules()?;
    weave::weave(&mut modules, &listed(&catalog, "base", |own| &own.base)?, |_, edited, _| edited)?;
    let mut variants = listed(&catalog, "reported", |own| &own.reported)?;
    variants.extend(listed(&catalog, "systematic", |own| &own.systematic)?);
    variants.extend(listed(&catalog, "honest", |own| &own.honest)?);
    variants.extend(listed(&catalog, "eager", |own| &own.eager)?);
    variants.extend(operators::variants(&mut modules, &catalog)?);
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
        .map(|Variant { kind, op, class, what, .. }| quote!([#kind, #op, #class, #what]));
    let texts = files.values();
    let file = syn::parse2(quote! {
        /// The text of each file in `catalog/`.
        const CATALOG: &[&str] = &[#(#texts),*];
        /// The kind, operation, class and description of each switch.
        const SWITCHES: &[[&str; 4]] = &[#(#rows),*];
        #[allow(warnings, clippy::all)]
        pub mod cpu { use crate::toolbox::*; #(#inner)* #(#root)* }
    })?;
    Ok(std::fs::write(
        PathBuf::from(std::env::var("OUT_DIR")?).join("woven.rs"),
        prettyplease::unparse(&file),
    )?)
}

/// The text of each file in `catalog/`, by its path.
fn catalog_files() -> Result<BTreeMap<PathBuf, String>> {
    println!("cargo::rerun-if-changed=catalog");
    let read = |entry: std::io::Result<std::fs::DirEntry>| {
        let path = entry?.path();
        let text = std::fs::read_to_string(&path)?;
        Ok((path, text))
    };
    Path::new("catalog").read_dir()?.map(read).collect()
}

fn parse(files: &BTreeMap<PathBuf, String>) -> Result<CatalogFile> {
    let mut catalog = CatalogFile::new();
    for (path, text) in files {
        let file: CatalogFile = toml::from_str(text).with_context(|| path.display().to_string())?;
        for (op, entries) in file {
            ensure!(!catalog.contains_key(&op), "{}: another file has {op} too", path.display());
            catalog.insert(op, entries);
        }
    }
    Ok(catalog)
}

/// The items of each file, but for its submodules and tests.
fn modules() -> Result<BTreeMap<String, Vec<Item>>> {
    println!("cargo::rerun-if-changed={KERNELS}");
    let mut modules = BTreeMap::new();
    for entry in Path::new(KERNELS).read_dir()? {
        let path = entry?.path();
        let mut items = syn::parse_file(&std::fs::read_to_string(&path)?)?.items;
        items.retain(|item| !matches!(item, Item::Mod(_)));
        modules.insert(path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), items);
    }
    Ok(modules)
}

fn listed(
    catalog: &CatalogFile,
    kind: &'static str,
    edits_of: fn(&Entries) -> &Edits,
) -> Result<Vec<Variant>> {
    let mut variants = Vec::new();
    for (op, own) in catalog {
        for (class, entries) in edits_of(own) {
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
                    kind,
                    op: op.clone(),
                    class: class.clone(),
                    what: what.clone(),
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
