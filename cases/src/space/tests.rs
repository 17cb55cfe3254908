use std::collections::HashSet;

use rayon::prelude::*;

use super::*;
use crate::Catalog;

const SMALL: &str = "{4q2kv,1q1kv,6q2kv}-d{64,128,72}/decode-{9,70}/{bf16,f16,f32}{,/kv-e4m3}
    {,/paged(16|24)}{,/alibi}{,/softcap3}/normal";

fn small() -> Space {
    Space::new("attention", SMALL).unwrap()
}

/// Every triple of levels that some id of the space holds, of the ids that are wanted.
fn triples(space: &Space, is_wanted: impl Fn(&str) -> bool) -> HashSet<[Level; 3]> {
    let longer = |rows: Vec<Row>, factor: &Vec<Level>| {
        let with = |row: &Row, level: &Level| [&row[..], &[*level]].concat();
        rows.iter().flat_map(|row| factor.iter().map(|level| with(row, level))).collect()
    };
    let rows = space.factors.iter().fold(vec![Row::new()], longer);
    let mut triples = HashSet::new();
    for row in rows.iter().filter(|row| is_wanted(&space.id(row))) {
        for c in 0..row.len() {
            for b in 0..c {
                triples.extend((0..b).map(|a| [row[a], row[b], row[c]]));
            }
        }
    }
    triples
}

#[test]
fn every_three_levels_meet_in_far_fewer_cases_than_there_are() {
    let space = small();
    let ids = space.sweep();
    assert_eq!(triples(&space, |id| ids.iter().any(|own| own == id)), triples(&space, |_| true));
    assert!(ids.len() < 70, "{} of 1,296 ids", ids.len());
    assert_eq!(ids, small().sweep());
}

#[test]
fn a_sweep_covers_what_a_kernel_serves_and_nothing_else() {
    let refusal = |id: &str| {
        let objections = [
            (!id.contains("/f32"), "only f32"),
            (id.contains("d64"), "no head size of 64"),
            (id.contains("kv-e4m3") && !id.contains("paged"), "FP8 only in pages"),
            (id.contains("alibi") && id.contains("softcap"), "not both"),
        ];
        objections.into_iter().find(|(applies, _)| *applies).map(|(_, reason)| reason.to_owned())
    };
    let mut space = small();
    space.exclude_refused(100, &mut |id| Ok(refusal(id))).unwrap();
    let ids = space.sweep();
    assert!(ids.iter().all(|id| refusal(id).is_none()), "{ids:#?}");
    let covered = triples(&space, |id| ids.iter().any(|own| own == id));
    let served = triples(&space, |id| refusal(id).is_none());
    assert_eq!(Vec::from_iter(served.difference(&covered)), [&[0; 3]; 0]);
    assert!((0..100).all(|seed| refusal(&space.draw(seed)).is_none()));
}

#[test]
fn a_kernel_that_serves_nothing_or_answers_at_random_is_not_asked_for_ever() {
    let mut space = small();
    space.exclude_refused(20, &mut |_| Ok(Some("no".into()))).unwrap();
    assert_eq!(space.sweep(), small().sweep());

    let mut questions = 0;
    let mut moody = |_: &str| {
        questions += 1;
        Ok((Random::new(1).below(questions, 2) == 0).then(String::new))
    };
    space.exclude_refused(20, &mut moody).unwrap();
    assert!(questions < 6000);
}

#[test]
fn the_sizes_that_a_kernel_names_become_levels() {
    let catalog = Catalog::load(&[]).unwrap();
    let mut space = small();
    space.add_values(&catalog, "page_size", &[16, 48]);
    space.add_values(&catalog, "head_size", &[80]);
    let new = &space.texts[small().texts.len()..];
    assert_eq!(new, ["/paged48", "80"]);
    assert!(space.sweep().iter().any(|id| id.contains("-d80/") && id.contains("/paged48/")));
}

#[test]
fn every_operation_has_a_sweep_of_ordinary_ids() {
    let catalog = Catalog::load(&[]).unwrap();
    let spaces = Space::all().unwrap();
    let named: HashSet<_> = spaces.iter().map(|space| space.op).collect();
    assert_eq!(named, Operation::all().iter().map(Operation::name).collect());
    spaces.par_iter().for_each(|space| {
        let case =
            |id: &String| catalog.unlisted(id).unwrap_or_else(|cause| panic!("{id}: {cause:#}"));
        let cases = Vec::from_iter(space.sweep().iter().map(case));
        assert!(!cases.is_empty(), "{}", space.draw(0));
        assert_eq!(catalog.unread_keys(&cases), []);
    });
}

#[test]
fn a_draw_follows_from_its_seed_and_moves_only_marked_numbers() {
    let space = Space::new("cast", "e5m2/page~64/block7{@saturate}/edges").unwrap();
    let ids: HashSet<String> = (0..400).map(|seed| space.draw(seed)).collect();
    assert_eq!(space.draw(5), space.draw(5));
    assert!(ids.len() > 100 && ids.iter().all(|id| id.contains("/block7/")));
    assert!(ids.contains("cast/e5m2/page65/block7/saturate=true/edges"));
}
