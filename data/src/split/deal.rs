//! Deciding which part each group goes to.

use std::collections::BTreeMap;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::{PARTS, SplitBy, SplitOptions};
use crate::message::{quoted, unknown_name};
use crate::{Error, Result};

const TRAIN: usize = 0;

/// The index in [`PARTS`] for each group that gets a part, given the groups' sizes.
pub(super) fn assign<'a>(
    sizes: &'a BTreeMap<String, usize>,
    options: &SplitOptions,
) -> Result<BTreeMap<&'a str, usize>> {
    if sizes.is_empty() {
        return Err(Error::input("there are no steps to split; check the file"));
    }
    let shares = shares(options)?;
    let names = [&options.train, &options.validation, &options.test];
    let mut part_of = named(sizes, names, options.by)?;

    let open: Vec<usize> = (0..PARTS.len())
        .filter(|&part| names[part].is_empty() && shares[part] > 0.0)
        .collect();
    let mut pool: Vec<(&str, f64)> = sizes
        .iter()
        .filter(|&(group, &size)| size > 0 && !part_of.contains_key(group.as_str()))
        .map(|(group, &size)| (group.as_str(), size as f64))
        .collect();
    if pool.len() < open.len() {
        return Err(too_few(pool.len(), &open, options.by));
    }
    pool.shuffle(&mut ChaCha8Rng::seed_from_u64(options.seed));

    let total = sizes.values().sum::<usize>() as f64;
    let pooled = pool.iter().map(|(_, size)| size).sum();
    let mut wanted = targets(shares, &open, total, pooled);
    for (turn, (group, size)) in pool.into_iter().enumerate() {
        // Each open part gets one group before any gets a second.
        let neediest = || {
            open.iter()
                .max_by(|&&a, &&b| wanted[a].total_cmp(&wanted[b]))
        };
        if let Some(&part) = open.get(turn).or_else(neediest) {
            wanted[part] -= size;
            part_of.insert(group, part);
        }
    }
    Ok(part_of)
}

fn shares(options: &SplitOptions) -> Result<[f64; 3]> {
    let (validation, test) = (options.validation_share, options.test_share);
    if validation >= 0.0 && test >= 0.0 && validation + test < 1.0 {
        return Ok([1.0 - (validation + test), validation, test]);
    }
    Err(Error::input(format!(
        "--validation-share is {validation} and --test-share {test}; give fractions, such as 0.1 \
         and 0.2, that add up to less than 1"
    )))
}

/// The steps that each open part aims at. Training takes what the others leave; if its groups are
/// named, the others divide the whole pool in the ratio of their shares.
fn targets(shares: [f64; 3], open: &[usize], total: f64, pooled: f64) -> [f64; 3] {
    let held_out: f64 = open
        .iter()
        .filter(|&&part| part != TRAIN)
        .map(|&part| shares[part])
        .sum();
    if !open.contains(&TRAIN) {
        return shares.map(|share| pooled * share / held_out);
    }
    let mut targets = shares.map(|share| total * share);
    targets[TRAIN] = pooled - total * held_out;
    targets
}

fn named<'a>(
    sizes: &'a BTreeMap<String, usize>,
    names: [&Vec<String>; 3],
    by: SplitBy,
) -> Result<BTreeMap<&'a str, usize>> {
    let mut part_of = BTreeMap::new();
    for (part, names) in names.into_iter().enumerate() {
        let flag = format!("--{}", PARTS[part]);
        for name in names {
            let Some((group, &size)) = sizes.get_key_value(name) else {
                let known: Vec<&str> = sizes.keys().map(String::as_str).collect();
                return Err(unknown_name(by.key(), name, &known).at(flag));
            };
            let fault = match part_of.insert(group.as_str(), part) {
                Some(earlier) => format!("is in --{} already; name it once", PARTS[earlier]),
                None if size == 0 => "has only duplicate or conflicting steps; leave it out".into(),
                None => continue,
            };
            return Err(Error::input(format!("{flag}: {} {fault}", quoted(name))));
        }
    }
    Ok(part_of)
}

fn too_few(groups: usize, open: &[usize], by: SplitBy) -> Error {
    let parts: Vec<&str> = open.iter().map(|&part| PARTS[part]).collect();
    let mend = match by {
        SplitBy::Domain => "use --by task",
        SplitBy::Task => "add steps of other tasks",
    };
    Error::input(format!(
        "too few {}s: {groups} left to deal, and one is needed for each of {}; {mend}, name fewer, \
         or give a part the share 0",
        by.key(),
        parts.join(", ")
    ))
}
