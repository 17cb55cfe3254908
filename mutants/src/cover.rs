//! Makes `cases/suites/covering.toml`: for each space, cases in which every two levels meet.

use std::collections::BTreeSet;

use anyhow::Result;
use kernproof_cases::{Catalog, Instance, Space};
use kernproof_gpu::cuda::{Target, check_support};
use kernproof_reference::Operation;

use crate::{earned, root};

const FILE: &str = "cases/suites/covering.toml";
const LEFT_OUT: &str = "# no case: ";
const HEADER: &str = r#"# Made by `cargo xtask mutants cover` from `../spaces.toml`. It keeps these ids and adds what is missing.
# A pair has no case if no draw with it was legal, ran on `cuda` and earned its place.
version = 1

[[cases]]
tier = "full"
purpose = "A fault that needs two features or sizes at once: every two of them meet in some case."
ids = [
"#;
/// Draws for one case. Later ones are plainer, since a plain case is more often legal.
const DRAWS: usize = 14;

/// A factor and one of its levels.
type Level = (usize, usize);
type Pair = [Level; 2];

#[derive(Default)]
struct Covering {
    ids: BTreeSet<String>,
    left_out: BTreeSet<String>,
}

/// The pairs that have neither a case nor a note that they cannot.
pub fn missing() -> Result<Vec<String>> {
    let covering = Covering::read()?;
    let of_space = |factors: Vec<Vec<String>>| {
        Vec::from_iter(covering.open(&factors).iter().map(|pair| describe(&factors, pair)))
    };
    Ok(spaces()?.into_iter().flat_map(of_space).collect())
}

/// Returns how many cases there are, and how many pairs have none.
pub fn update() -> Result<[usize; 2]> {
    let (catalog, mut covering) = (Catalog::load(&[])?, Covering::read()?);
    for factors in spaces()? {
        let (mut open, mut random) = (covering.open(&factors), fastrand::Rng::with_seed(0));
        while let Some(&pair) =
            open.iter().max_by_key(|[a, b]| factors[a.0].len() * factors[b.0].len())
        {
            let mut draws =
                (0..DRAWS).map(|draw| draw_levels(&factors, pair, &open, draw, &mut random));
            match draws.find(|levels| is_fit(&catalog, &id(&factors, levels))) {
                Some(levels) => {
                    open.retain(|pair| !has(&levels, pair));
                    covering.ids.insert(id(&factors, &levels));
                }
                None => {
                    open.remove(&pair);
                    covering.left_out.insert(describe(&factors, &pair));
                }
            }
        }
    }
    // A later case may have taken in a pair that was given up.
    let notes = std::mem::take(&mut covering.left_out);
    for factors in spaces()? {
        let open = covering.open(&factors).into_iter().map(|pair| describe(&factors, &pair));
        covering.left_out.extend(Vec::from_iter(open.filter(|note| notes.contains(note))));
    }
    let ids = String::from_iter(covering.ids.iter().map(|id| format!("    \"{id}\",\n")));
    let notes =
        String::from_iter(covering.left_out.iter().map(|note| format!("{LEFT_OUT}{note}\n")));
    kernproof::AtomicFile::write_whole(
        &root().join(FILE),
        format!("{HEADER}{ids}]\n\n{notes}").as_bytes(),
    )?;
    Ok([covering.ids.len(), covering.left_out.len()])
}

fn spaces() -> Result<Vec<Vec<Vec<String>>>> {
    let has_tensors = |space: &&Space| Operation::named(space.op).is_ok_and(|op| !op.is_plain());
    Ok(Space::all()?.iter().filter(has_tensors).map(Space::factors).collect())
}

impl Covering {
    fn read() -> Result<Self> {
        let text = std::fs::read_to_string(root().join(FILE))?;
        let ids = text.lines().filter_map(|line| line.strip_prefix("    \"")?.strip_suffix("\","));
        let notes = text.lines().filter_map(|line| line.strip_prefix(LEFT_OUT));
        Ok(Self {
            ids: ids.map(str::to_owned).collect(),
            left_out: notes.map(str::to_owned).collect(),
        })
    }

    fn open(&self, factors: &[Vec<String>]) -> BTreeSet<Pair> {
        let cases = Vec::from_iter(self.ids.iter().filter_map(|id| levels_of(factors, id)));
        let varied = factors.iter().enumerate().filter(|(_, levels)| levels.len() > 1);
        let levels = Vec::from_iter(
            varied.flat_map(|(factor, levels)| (0..levels.len()).map(move |level| (factor, level))),
        );
        let pairs =
            levels.iter().flat_map(|a| levels.iter().filter(|b| a.0 < b.0).map(|b| [*a, *b]));
        pairs
            .filter(|pair| {
                !cases.iter().any(|case| has(case, pair))
                    && !self.left_out.contains(&describe(factors, pair))
            })
            .collect()
    }
}

/// The pair, and for each other factor the level that meets most open pairs, or in later draws its plainest.
fn draw_levels(
    factors: &[Vec<String>],
    pair: Pair,
    open: &BTreeSet<Pair>,
    draw: usize,
    random: &mut fastrand::Rng,
) -> Vec<usize> {
    let (mut chosen, mut order) = (pair.to_vec(), Vec::from_iter(0..factors.len()));
    order.retain(|factor| pair.iter().all(|level| level.0 != *factor));
    random.shuffle(&mut order);
    for factor in order {
        let mut levels = Vec::from_iter((0..factors[factor].len()).map(|level| (factor, level)));
        random.shuffle(&mut levels);
        let gain = |level: &Level| {
            chosen
                .iter()
                .filter(|other| open.contains(&[*level.min(other), *level.max(other)]))
                .count()
        };
        let best =
            levels.into_iter().max_by_key(gain).filter(|_| random.usize(..DRAWS - 1) >= draw);
        chosen.push(best.unwrap_or((factor, 0)));
    }
    chosen.sort_unstable();
    chosen.into_iter().map(|level| level.1).collect()
}

fn is_fit(catalog: &Catalog, id: &str) -> bool {
    let check = || -> Result<bool> {
        let case = catalog.unlisted(id)?;
        let Instance { memory, calls } = case.build(0)?;
        for call in &calls {
            check_support(call, &memory, &Target::typical(89))?;
        }
        Ok(earned::shortcomings(catalog, &case)?.is_empty())
    };
    check().unwrap_or(false)
}

fn has(levels: &[usize], pair: &Pair) -> bool {
    pair.iter().all(|(factor, level)| levels[*factor] == *level)
}

fn id(factors: &[Vec<String>], levels: &[usize]) -> String {
    factors.iter().zip(levels).map(|(factor, level)| factor[*level].as_str()).collect()
}

fn levels_of(factors: &[Vec<String>], id: &str) -> Option<Vec<usize>> {
    let Some((first, rest)) = factors.split_first() else { return id.is_empty().then(Vec::new) };
    let with = |(level, text): (usize, &String)| {
        Some([vec![level], levels_of(rest, id.strip_prefix(text)?)?].concat())
    };
    first.iter().enumerate().find_map(with)
}

/// The plainest id stands for the space.
fn describe(factors: &[Vec<String>], pair: &Pair) -> String {
    let level = |(factor, level): Level| match factors[factor][level].as_str() {
        "" => format!(
            "no {}",
            factors[factor]
                .iter()
                .filter(|text| !text.is_empty())
                .cloned()
                .collect::<Vec<_>>()
                .join(" or ")
        ),
        text => text.to_owned(),
    };
    format!("{}: {} with {}", id(factors, &vec![0; factors.len()]), level(pair[0]), level(pair[1]))
}
