//! Finds expressions by their tokens, and puts a switch in their place.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use quote::{ToTokens, quote};
use syn::visit_mut::{self, VisitMut};
use syn::{Expr, Item, parse_quote};

use crate::{Edit, Variant};

/// Makes one expression of an edit's number, its replacement and the original.
pub type Join = fn(usize, Expr, &Expr) -> Expr;

/// Gets `module::function` and an expression, and may give the numbered edits that are to be joined
/// with that expression once its parts have been visited.
pub trait Visit: FnMut(&str, &Expr) -> Vec<(usize, Expr)> {}
impl<F: FnMut(&str, &Expr) -> Vec<(usize, Expr)>> Visit for F {}

struct Walker<'a, F> {
    module: &'a str,
    at: String,
    visit: &'a mut F,
    join: Join,
}

pub fn walk(modules: &mut BTreeMap<String, Vec<Item>>, join: Join, mut visit: impl Visit) {
    for (module, items) in modules {
        let mut walker = Walker { module, at: String::new(), visit: &mut visit, join };
        items.iter_mut().for_each(|item| walker.visit_item_mut(item));
    }
}

impl<F: Visit> VisitMut for Walker<'_, F> {
    fn visit_signature_mut(&mut self, signature: &mut syn::Signature) {
        self.at = format!("{}::{}", self.module, signature.ident);
    }

    fn visit_item_const_mut(&mut self, _: &mut syn::ItemConst) {}

    fn visit_impl_item_const_mut(&mut self, _: &mut syn::ImplItemConst) {}

    fn visit_macro_mut(&mut self, call: &mut syn::Macro) {
        let inside = &call.tokens;
        if call.path.is_ident("vec") {
            let mut array: Expr = parse_quote!([#inside]);
            visit_mut::visit_expr_mut(self, &mut array);
            call.tokens = match array {
                Expr::Repeat(syn::ExprRepeat { expr, len, .. }) => quote!(#expr; #len),
                Expr::Array(array) => array.elems.to_token_stream(),
                _ => unreachable!("it is in brackets"),
            };
        }
    }

    fn visit_expr_mut(&mut self, expr: &mut Expr) {
        let switches = (self.visit)(&self.at, expr);
        visit_mut::visit_expr_mut(self, expr);
        for (switch, replacement) in switches {
            *expr = (self.join)(switch, replacement, expr);
        }
    }
}

/// Without the spaces and trailing commas that formatting adds.
pub fn spelling(expr: &Expr) -> String {
    expr.to_token_stream().to_string().replace(char::is_whitespace, "").replace(",)", ")")
}

pub fn weave(
    modules: &mut BTreeMap<String, Vec<Item>>,
    variants: &[Variant],
    join: Join,
) -> Result<()> {
    let edits = variants
        .iter()
        .enumerate()
        .flat_map(|(switch, variant)| variant.edits.iter().map(move |edit| (switch, edit)));
    let edits: Vec<(usize, &Edit, String)> =
        edits.map(|(switch, edit)| (switch, edit, spelling(&edit.find))).collect();
    let mut found = HashSet::new();
    walk(modules, join, |at: &str, expr: &Expr| {
        let spelt = spelling(expr);
        let matching =
            edits.iter().enumerate().filter(|(_, (_, edit, find))| edit.at == at && *find == spelt);
        let switch = |(number, (switch, edit, _)): (usize, &(usize, &Edit, String))| {
            found.insert(number);
            (*switch, edit.replace.clone())
        };
        matching.map(switch).collect()
    });
    let stale = edits.iter().enumerate().filter(|(number, _)| !found.contains(number));
    let stale = Vec::from_iter(stale.map(|(_, (switch, edit, find))| {
        let Variant { kind, op, what, .. } = &variants[*switch];
        format!("catalog/: {op}.{kind}: {what}: {} has no `{find}`", edit.at)
    }));
    ensure!(
        stale.is_empty(),
        "the `cpu` kernels have changed under these edits:\n{}",
        stale.join("\n")
    );
    Ok(())
}
