//! Mutants that nobody chose: every comparison, every `+ 1` or `- 1` and every `div_ceil` of the kernels,
//! off by one.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use quote::ToTokens;
use syn::{BinOp, Expr, Item, parse_quote};

use crate::catalog_file::CatalogFile;
use crate::weave::{spelling, walk};
use crate::{Edit, Variant};

/// This module only picks a kernel or refuses a call.
const DISPATCH: &str = "mod";

pub fn variants(
    modules: &mut BTreeMap<String, Vec<Item>>,
    catalog: &CatalogFile,
) -> Result<Vec<Variant>> {
    let mut found = BTreeMap::new();
    walk(
        modules,
        |_, _, original| original.clone(),
        |at: &str, expr: &Expr| {
            if let Some((change, replace)) = off_by_one(expr) {
                let edit = Edit { at: at.to_owned(), find: expr.clone(), replace };
                found.insert(format!("in {at}, `{}` {change}", text(expr)), edit);
            }
            Vec::new()
        },
    );
    let owner = |place: &str| {
        catalog.iter().find(|(_, own)| own.off_by_one.iter().any(|listed| listed == place))
    };
    let mut variants = Vec::new();
    for (what, edit) in found {
        let module = edit.at.split("::").next().unwrap_or_default();
        if module == DISPATCH || catalog.values().any(|own| own.no_kernel.contains(&edit.at)) {
            continue;
        }
        let (op, _) = owner(&edit.at).or(owner(module)).with_context(|| {
            format!("no operation in catalog/ has `{module}` in its `off_by_one`")
        })?;
        let class = "off-by-one".into();
        variants.push(Variant {
            kind: "systematic",
            op: op.clone(),
            class,
            what,
            edits: vec![edit],
        });
    }
    Ok(variants)
}

fn off_by_one(expr: &Expr) -> Option<(String, Expr)> {
    match expr {
        Expr::Binary(binary) => {
            let op: BinOp = match binary.op {
                BinOp::Lt(_) => parse_quote!(<=),
                BinOp::Le(_) => parse_quote!(<),
                BinOp::Gt(_) => parse_quote!(>=),
                BinOp::Ge(_) => parse_quote!(>),
                BinOp::Add(_) | BinOp::Sub(_) if spelling(&binary.right) == "1" => {
                    return Some(("without the 1".into(), *binary.left.clone()));
                }
                _ => return None,
            };
            let (left, right) = (&binary.left, &binary.right);
            Some((format!("with {}", op.to_token_stream()), parse_quote!((#left) #op #right)))
        }
        Expr::MethodCall(call) if call.method == "div_ceil" => {
            let (dividend, divisor) = (&call.receiver, &call.args);
            Some(("rounded down".into(), parse_quote!(#dividend.div_euclid(#divisor))))
        }
        _ => None,
    }
}

fn text(expr: &Expr) -> String {
    let source = prettyplease::unparse(&parse_quote!(const _: () = #expr;));
    let words = Vec::from_iter(source.split_whitespace().skip(4));
    words.join(" ").trim_end_matches(';').replace(" .", ".")
}
