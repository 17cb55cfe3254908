//! Makes a file in `cases/suites/covering` for each family: for each space, cases in which every two levels meet.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use kernproof_cases::{Catalog, Instance, Space};
use kernproof_gpu::cuda::{Target, check_support};
use kernproof_reference::Operation;

use crate::{root, sensitivity};

const FOLDER: &str = "cases/suites/covering";
const LEFT_OUT: &str = "# no case: ";
const HEADER: &str = r#"# Made by `cargo xtask mutants cover` from the spaces of this family. It keeps these ids and adds what is missing.
# A pair has no case if no draw with it was legal, ran on `cuda` and needed each of its features.
version = 1

[[cases]]
tier = "full"
purpose = "A fault that needs two features or sizes at once: every two of them meet in some case."
ids = [
"#;
/// The number of draws for one case. Later ones are simpler, since a simple case is more often legal.
const DRAWS: usize = 14;

/// The levels of each factor of a space.
type Factors = Vec<Vec<String>>;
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
    let mut missing = Vec::new();
    for (file, spaces) in spaces_by_family()? {
        let covering = Covering::read(&file)?;
        missing.extend(spaces.iter().flat_map(|factors| covering.open_notes(factors)));
    }
    Ok(missing)
}

/// Returns how many cases there are, and how many pairs have none.
pub fn update() -> Result<[usize; 2]> {
    let catalog = Catalog::load(&[])?;
    let mut cases = 0;
    let mut left_out = 0;
    for (file, spaces) in spaces_by_family()? {
        let mut covering = Covering::read(&file)?;
        spaces.iter().for_each(|factors| covering.complete(&catalog, factors));
        // A later case may have taken in a pair that was given up.
        let notes = std::mem::take(&mut covering.left_out);
        let open = spaces.iter().flat_map(|factors| covering.open_notes(factors));
        covering.left_out = open.filter(|note| notes.contains(note)).collect();
        covering.write(&file)?;
        cases += covering.ids.len();
        left_out += covering.left_out.len();
    }
    Ok([cases, left_out])
}

/// The spaces of the operations on tensors, by the generated file of their family.
fn spaces_by_family() -> Result<BTreeMap<PathBuf, Vec<Factors>>> {
    let mut families: BTreeMap<PathBuf, Vec<Factors>> = BTreeMap::new();
    for space in Space::all()? {
        if Operation::named(space.op)?.has_tensors() {
            families
                .entry(root().join(FOLDER).join(&space.file))
                .or_default()
                .push(space.factors());
        }
    }
    Ok(families)
}

impl Covering {
    /// A new family has no file yet.
    fn read(file: &Path) -> Result<Self> {
        let text = if file.exists() { std::fs::read_to_string(file)? } else { String::new() };
        let ids = text.lines().filter_map(|line| line.strip_prefix("    \"")?.strip_suffix("\","));
        let notes = text.lines().filter_map(|line| line.strip_prefix(LEFT_OUT));
        Ok(Self {
            ids: ids.map(str::to_owned).collect(),
            left_out: notes.map(str::to_owned).collect(),
        })
    }

    fn write(&self, file: &Path) -> Result<()> {
        let ids = String::from_iter(self.ids.iter().map(|id| format!("    \"{id}\",\n")));
        let notes =
            String::from_iter(self.left_out.iter().map(|note| format!("{LEFT_OUT}{note}\n")));
        let gap = if notes.is_empty() { "" } else { "\n" };
        kernproof::AtomicFile::write_whole(file, format!("{HEADER}{ids}]\n{gap}{notes}").as_bytes())
    }

    /// Gives each open pair of a space a case, or a note that it has none.
    fn complete(&mut self, catalog: &Catalog, factors: &[Vec<String>]) {
        let mut open = self.open(factors);
        let mut random = fastrand::Rng::with_seed(0);
        while let Some(&pair) =
            open.iter().max_by_key(|[a, b]| factors[a.0].len() * factors[b.0].len())
        {
            let mut draws =
                (0..DRAWS).map(|draw| draw_levels(factors, pair, &open, draw, &mut random));
            match draws.find(|levels| is_fit(catalog, &id(factors, levels))) {
                Some(levels) => {
                    open.retain(|pair| !has(&levels, pair));
                    self.ids.insert(id(factors, &levels));
                }
                None => {
                    open.remove(&pair);
                    self.left_out.insert(describe(factors, &pair));
                }
            }
        }
    }

    fn open_notes(&self, factors: &[Vec<String>]) -> Vec<String> {
        self.open(factors).iter().map(|pair| describe(factors, pair)).collect()
    }

    /// The pairs that have neither a case nor a note.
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

/// Takes the pair, and for each other factor the level that meets most open pairs. Later draws more often
/// take a factor's simplest level.
fn draw_levels(
    factors: &[Vec<String>],
    pair: Pair,
    open: &BTreeSet<Pair>,
    draw: usize,
    random: &mut fastrand::Rng,
) -> Vec<usize> {
    let mut chosen = pair.to_vec();
    let mut order = Vec::from_iter(0..factors.len());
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
        Ok(sensitivity::shortcomings(catalog, &case)?.is_empty())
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

/// Names a pair. The simplest id stands for the space.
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
