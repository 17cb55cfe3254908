//! Replays the record. The checks take turns, since the process has one switch.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use kernproof_cases::{Case, Catalog, Tier};
use kernproof_mutants::record::{self, HonestRow, Row};
use kernproof_mutants::{Kind, cuda, honest, matrix, mutants, offers, page, proofs, sensitivity};
use kernproof_reference::Operation;
use libtest_mimic::{Arguments, Trial};

macro_rules! trials {
    ($($check:ident),* $(,)?) => {
        vec![$(Trial::test(stringify!($check), || $check().map_err(|error| format!("{error:#}").into()))),*]
    };
}

fn main() {
    // Some mutants are caught by crashing.
    std::panic::set_hook(Box::new(|_| {}));
    let trials = trials![
        each_mutant_is_caught_by_its_recorded_case,
        a_case_that_lacks_the_trigger_misses_its_mutant,
        each_mutant_is_recorded_as_caught_or_has_a_proof,
        the_mutants_cover_every_report_and_operation,
        smoke_catches_nine_in_ten,
        each_cuda_patch_applies,
        no_honest_variant_is_accused,
        a_rounded_key_or_a_subnormal_intermediate_is_not_accused,
        only_a_mutant_whose_fault_is_a_precision_is_offered_one,
        each_honest_variant_passes_under_its_measured_precision,
        no_declaration_hides_an_error_of_two_percent,
        each_case_tests_what_its_id_says,
        an_idle_feature_is_noticed,
        smoke_sees_late_rows_that_are_left_zero,
        the_manual_follows_the_record,
    ];
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit();
}

fn rows() -> Result<Vec<Row>> {
    Ok([record::read("cpu")?, record::read("cuda")?].concat())
}

fn all_cases() -> Result<Vec<Case>> {
    let catalog = Catalog::load(&[])?;
    Ok([catalog.select(&[], Tier::Stress)?, catalog.sample_of_sweep(&[], 1)?].concat())
}

fn none(what: &str, found: impl IntoIterator<Item = impl ToString>) -> Result<()> {
    let found = Vec::from_iter(found.into_iter().map(|item| item.to_string()));
    ensure!(found.is_empty(), "{what}:\n{}", found.join("\n"));
    Ok(())
}

fn each_mutant_is_caught_by_its_recorded_case() -> Result<()> {
    let (mutants, mut by_case) = (mutants()?, BTreeMap::<_, Vec<usize>>::new());
    for row in record::read::<Row>("cpu")? {
        let at = mutants.iter().position(|mutant| mutant.name == row.mutant);
        if let Some((catch, at)) = row.caught.zip(at) {
            by_case.entry(catch.case).or_default().push(at);
        }
    }
    let mut missed = Vec::new();
    for case in all_cases()? {
        missed.extend(matrix::missed_by(
            &case,
            &mutants,
            by_case.remove(&case.id).unwrap_or_default(),
        )?);
    }
    none("cases that are gone", by_case.keys())?;
    none("missed", missed)
}

fn a_case_that_lacks_the_trigger_misses_its_mutant() -> Result<()> {
    let (mutants, catalog) = (mutants()?, Catalog::load(&[])?);
    let at = mutants.iter().position(|mutant| mutant.name.starts_with("attention: F1 "));
    for (keys, misses) in [(10, 1), (11, 0)] {
        let case =
            catalog.unlisted(&format!("attention/2q1kv-d64/decode-{keys}/bf16/left9/flat"))?;
        ensure!(
            matrix::missed_by(&case, &mutants, at.into_iter().collect())?.len() == misses,
            "{}",
            case.id
        );
    }
    Ok(())
}

fn each_mutant_is_recorded_as_caught_or_has_a_proof() -> Result<()> {
    let (rows, proofs) = (rows()?, proofs()?);
    let names =
        mutants()?.into_iter().map(|mutant| mutant.name).chain(cuda::patches()?.into_keys());
    let (names, recorded) =
        (BTreeSet::from_iter(names), rows.iter().map(|row| row.mutant.clone()).collect());
    none("the record is out of date for", names.symmetric_difference(&recorded))?;
    none("proofs without a mutant", proofs.keys().filter(|name| !names.contains(*name)))?;
    let unsettled =
        rows.iter().filter(|row| row.caught.is_some() == proofs.contains_key(&row.mutant));
    none("missed, or caught despite a proof", unsettled.map(|row| &row.mutant))?;
    let cases = all_cases()?;
    let tiers = BTreeMap::from_iter(cases.iter().map(|case| (&case.id, case.tier)));
    let moved = rows
        .iter()
        .flat_map(|row| &row.caught)
        .filter(|catch| tiers.get(&catch.case) != Some(&catch.tier));
    none("cases that left their tier", moved.map(|catch| &catch.case))
}

fn the_mutants_cover_every_report_and_operation() -> Result<()> {
    let (mut rows, reports) = (rows()?, page::reports()?);
    rows.retain(|row| row.caught.is_some());
    ensure!(reports.len() >= 40);
    none(
        "reports without a mutant",
        reports.keys().filter(|fault| rows.iter().all(|row| row.fault() != Some(fault))),
    )?;
    let count = |kind| rows.iter().filter(|row| row.kind == kind).count();
    ensure!(count(Kind::Systematic) >= 150 && count(Kind::Cuda) >= 20);
    let has_mutant = |op: &&str| {
        rows.iter()
            .any(|row| row.kind == Kind::Systematic && row.mutant.starts_with(&format!("{op}: ")))
    };
    none(
        "operations without a mutant",
        Operation::all().iter().map(Operation::name).filter(|op| !has_mutant(op)),
    )
}

fn smoke_catches_nine_in_ten() -> Result<()> {
    let rows = rows()?;
    let caught = rows.iter().filter(|row| row.tier() == Some(Tier::Smoke)).count();
    let wrong = rows.len() - proofs()?.len();
    ensure!(10 * caught >= 9 * wrong, "{caught} of {wrong}");
    Ok(())
}

fn each_cuda_patch_applies() -> Result<()> {
    cuda::patches()?.values().try_for_each(|patch| patch.sources().map(drop))
}

/// On a seed that the record does not have.
fn no_honest_variant_is_accused() -> Result<()> {
    let catalog = Catalog::load(&[])?;
    let cases = [catalog.select(&[], Tier::Smoke)?, catalog.sample_of_sweep(&[], 40)?].concat();
    let fresh = honest::run(|_| true, cases, 20..21)?;
    let recorded = record::read::<HonestRow>("honest")?;
    let swept = record::read::<HonestRow>("honest-sweep")?;
    let names = |rows: &[HonestRow]| Vec::from_iter(rows.iter().map(|row| row.variant.clone()));
    ensure!(fresh.len() >= 30 && names(&fresh) == names(&recorded), "the record is out of date");
    let idle = recorded.iter().filter(|row| row.changed == 0 || row.seeds < 20);
    none("variants that show nothing", idle.map(|row| &row.variant))?;
    none("accused", recorded.iter().chain(&swept).chain(&fresh).flat_map(|row| &row.accusations))
}

fn a_rounded_key_or_a_subnormal_intermediate_is_not_accused() -> Result<()> {
    let ids = [
        "attention/8q2kv-d128/empty-rows/bf16/paged16/kv-e4m3/p-fp8/normal",
        "inkling_qkv_prep/4q2kv-d128/batch-2x1of6/f16/extent40/tau3/rel_rank=5/fenced/faint",
    ];
    let cases = Catalog::load(&[])?.select(&ids.map(str::to_owned), Tier::Smoke)?;
    let rows = honest::run(|_| true, cases, 0..1)?;
    for name in ["dequantized to 16 bits", "16-bit results of the convolution"] {
        ensure!(rows.iter().any(|row| row.variant.ends_with(name) && row.changed == 1), "{name}");
    }
    none("accused", rows.iter().flat_map(|row| &row.accusations))
}

/// Each mutant is probed on the case that is recorded as catching it.
fn only_a_mutant_whose_fault_is_a_precision_is_offered_one() -> Result<()> {
    let catches = rows()?.into_iter().filter_map(|row| Some((row.mutant, row.caught?.case)));
    let catches = BTreeMap::from_iter(catches);
    let (mutants, precisions) = (mutants()?, offers::precisions()?);
    // The recorded cases of narrow sums are too large to probe, or lose more than may be declared.
    let shorter_sums = [
        "attention/4q2kv-d64/chunk-24of1500/bf16/normal",
        "sparse_attention/latent-16h/decode-1000/bf16/top2000/normal",
        "fp8_block_gemm/n64-k2048/tokens-4/bf16/w8a8/flat",
    ];
    let catalog = Catalog::load(&[])?;
    let mut cases = catalog.select(&[], Tier::Full)?;
    for id in shorter_sums {
        cases.push(catalog.unlisted(id)?);
    }
    let all = offers::of_mutants(&mutants, &cases, |mutant, case| {
        catches.get(&mutant.name) == Some(&case.id)
            || precisions.contains_key(&mutant.name) && shorter_sums.contains(&&*case.id)
    })?;
    let by_name = BTreeMap::from_iter(mutants.iter().map(|mutant| &mutant.name).zip(&all));
    ensure!(all.iter().filter(|offers| offers.failures > 0).count() > 500);
    let wrong =
        by_name.iter().filter_map(|(name, own)| Some(format!("{name}: {}", own.wrong.first()?)));
    none("wrong offers", wrong)?;
    let is_offered = |name: &String| by_name.get(name).is_some_and(|offers| offers.right > 0);
    none("not offered their precision", precisions.keys().filter(|name| !is_offered(name)))
}

/// A third of the smoke cases keeps this quick. `cargo xtask mutants offers --honest` takes all.
fn each_honest_variant_passes_under_its_measured_precision() -> Result<()> {
    let cases =
        Vec::from_iter(Catalog::load(&[])?.select(&[], Tier::Smoke)?.into_iter().step_by(3));
    let (calls, complaints) = offers::of_honest_variants(&cases)?;
    ensure!(calls > 100, "only {calls} calls were measured");
    none("measured wrongly", complaints)
}

fn no_declaration_hides_an_error_of_two_percent() -> Result<()> {
    let cases = Catalog::load(&[])?.select(&[], Tier::Smoke)?;
    none("an error of 2% passes", sensitivity::hiding(&cases, 0.02)?)
}

fn each_case_tests_what_its_id_says() -> Result<()> {
    let catalog = Catalog::load(&[])?;
    none("idle cases", sensitivity::idle_cases(&catalog, &catalog.select(&[], Tier::Full)?))
}

fn an_idle_feature_is_noticed() -> Result<()> {
    let catalog = Catalog::load(&[])?;
    let case = catalog.unlisted("attention/2q1kv-d64/prefill-9/bf16/left99/softcap1/normal")?;
    let found = sensitivity::shortcomings(&catalog, &case)?;
    ensure!(found == ["the result without `left99`"], "{found:?}");
    Ok(())
}

fn smoke_sees_late_rows_that_are_left_zero() -> Result<()> {
    let cases = Catalog::load(&[])?.select(&[], Tier::Smoke)?;
    none("blind to rows from 1,024 on", sensitivity::blind_to_late_rows(&cases, 1024)?)
}

fn the_manual_follows_the_record() -> Result<()> {
    let files = page::files()?;
    let stale = files
        .iter()
        .filter(|(path, text)| std::fs::read_to_string(path).ok().as_ref() != Some(text));
    none("run `cargo xtask mutants page` for", stale.map(|(path, _)| path.display()))
}
