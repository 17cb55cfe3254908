use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, bail};
use kernproof_cases::{Case, Instance};
use kernproof_reference::{Approximation, Operation, Params, Scope, View, typed};

use super::{Sources, explain_cause};
use crate::cli::Exit;
use crate::report::say;

/// The cost of an approximation is measured on so many tokens of each call.
const TOKENS: usize = 128;

/// By step and element.
type Values = std::collections::BTreeMap<(usize, usize), f64>;

#[derive(clap::Args)]
pub struct Args {
    /// The id of a case, or the name of a cause such as keys-dropped
    #[arg(value_name = "ID_OR_CAUSE")]
    id: String,
    #[command(flatten)]
    sources: Sources,
    /// The seed of the inputs on which the cost of an approximation is measured
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn execute(args: &Args) -> Result<Exit> {
    if let Some(text) = explain_cause::describe(&args.id) {
        say(&text);
        return Ok(Exit::Success);
    }
    if !args.id.contains(['/', '*']) && Operation::named(&args.id).is_err() {
        let causes = explain_cause::all();
        bail!(typed::unknown(
            "cause",
            &args.id,
            BTreeSet::from_iter(causes.iter().map(|cause| cause.0.as_str()))
        ));
    }
    let case = &args.sources.one_case(&args.id)?;
    say(&case.id);
    if !case.purpose.is_empty() {
        say(&format!("tier: {}\npurpose: {}", case.tier, case.purpose));
    }
    case.tags().iter().for_each(|tag| say(&format!("tag: {tag}")));
    say("\nsettings:");
    let settings = case
        .settings_table()?
        .into_iter()
        .filter(|(key, _)| !["params", "steps"].contains(&key.as_str()));
    settings.for_each(|(key, value)| say(&format!("    {key} = {value}")));

    let calls = case.build(args.seed)?.calls;
    let mut shown = HashSet::new();
    // Later rounds and pieces repeat the steps.
    for call in calls.iter().filter(|call| {
        shown.insert((&call.op, Vec::from_iter(call.inputs.values().map(View::width))))
    }) {
        let defaults = call.operation()?.defaults();
        say(&format!("\n{}, with the parameters that differ from the defaults:", call.op));
        let changed = call.params.iter().filter(|(key, value)| defaults.get(*key) != Some(value));
        changed.for_each(|(key, value)| say(&format!("    {key} = {value}")));
        for (direction, views) in [("in ", &call.inputs), ("out", &call.outputs)] {
            views.iter().for_each(|(name, view)| {
                say(&format!("    {direction} {name}: {} {:?}", view.dtype, view.shape))
            });
        }
        if !call.operation()?.has_tensors() {
            say(&format!(
                "result: {}",
                serde_json::to_string(&call.operation()?.answer_or_refusal(&call.params))?
            ));
        }
    }
    accuracy(case, args.seed)?;
    let costs = case.preset_costs(args.seed)?;
    if !costs.is_empty() {
        say(&format!("\n{}", costs.join("\n")));
    }
    Ok(Exit::Success)
}

/// What each approximation costs alone, and all together. This is reported, never judged.
fn accuracy(case: &Case, seed: u64) -> Result<()> {
    let op = Operation::named(case.op)?;
    let facts = case.facts(op);
    let is_used = |approximation: &&Approximation| {
        approximation.off().iter().any(|(key, off)| facts[key] != *off)
    };
    let used: Vec<_> = op.approximations().iter().filter(is_used).collect();
    if used.is_empty() {
        return Ok(());
    }
    let only = |kept: &str| -> Params {
        used.iter().filter(|a| a.name != kept).flat_map(|a| a.off()).collect()
    };
    let (exact, _) = outputs(&case.with_params(&only("")), seed)?;
    say(&format!(
        "\naccuracy against exact {}:\n    {:<16}{:>20}{:>18}",
        case.op, "", "relative RMS error", "budgets widened"
    ));
    let together = (used.len() > 1).then(|| ("all together", Params::new()));
    for (name, params) in used.iter().map(|a| (a.name, only(a.name))).chain(together) {
        let (values, widened) = outputs(&case.with_params(&params), seed)?;
        let shared = || exact.iter().filter_map(|(at, exact)| Some((exact, values.get(at)?)));
        let error = shared().map(|(a, b)| (a - b).powi(2)).sum::<f64>()
            / shared().map(|(a, _)| a * a).sum::<f64>();
        let widened = widened as f64 / values.len() as f64;
        say(&format!("    {name:<16}{:>19.2}%{:>17.1}%", 100.0 * error.sqrt(), 100.0 * widened));
    }
    Ok(())
}

/// The main output of each call of the case's operation, and how many are widened.
fn outputs(case: &Case, seed: u64) -> Result<(Values, usize)> {
    let Instance { mut memory, calls } = case.build(seed)?;
    let (mut values, mut widened) = (Values::new(), 0);
    for (step, call) in calls.iter().enumerate() {
        let mut scope = Scope::default();
        scope.max_tokens = (call.op == case.op).then_some(TOKENS);
        let expected = call.expect(&memory, &scope)?;
        if call.op == case.op {
            for (start, run) in expected[0].starts.iter().zip(expected[0].elements.rows()) {
                values.extend((*start..).zip(run).map(|(at, element)| ((step, at), element.value)));
            }
            widened += expected[0].widened;
        }
        call.store(&expected, &mut memory)?;
    }
    Ok((values, widened))
}
