//! Strategies for damaged input, and a proptest runner with a fixed seed. The unit tests of private parsers
//! include this file by its path.
#![allow(dead_code, reason = "each crate uses a part")]

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value as Json, json};

/// Parted by `|`.
const AWKWARD: &str = "| |\n|\r|\t|\0|é|日|🚢|\u{feff}|\u{2028}|0|1|f|Z|-|+|.|,|:|/|=|#|\\|\"|'|[|]|{|}|${|*a|&a |<<: |\
    null|NaN|e-400|e400|4294967296|9223372036854775808|999999999999999999999999999999999999999999";

pub fn runner(cases: u32) -> TestRunner {
    let seed = std::env::var("SLIPWAY_PROPERTY_SEED").map_or(1, |seed| seed.parse().expect("a numeric seed"));
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        ..Config::default()
    })
}

/// Panics with the smallest failing input that proptest finds.
pub fn check<S: Strategy>(cases: u32, inputs: S, property: impl Fn(&S::Value)) {
    let result = runner(cases).run(&inputs, |input| {
        property(&input);
        Ok(())
    });
    if let Err(failure) = result {
        panic!("{failure}");
    }
}

/// Tries each sample, then each with a multi-byte character at every position, then random damage.
pub fn check_mutants(samples: &[&str], property: impl Fn(&str)) {
    for sample in samples {
        check(1, Just(*sample), |text| property(text));
        for (before, after) in (0..=sample.len()).filter_map(|at| sample.split_at_checked(at)) {
            check(1, Just(format!("{before}日{after}")), |text| property(text));
        }
    }
    let samples = Vec::from_iter(samples.iter().map(ToString::to_string));
    check(1000, select(samples).prop_flat_map(mutant), |text| property(text));
}

/// Up to `max` of `parts`, joined.
pub fn joined(parts: &[&'static str], max: usize) -> BoxedStrategy<String> {
    vec(select(parts.to_vec()), 0..=max).prop_map(|parts| parts.concat()).boxed()
}

pub fn noise(max: usize) -> BoxedStrategy<String> {
    joined(&Vec::from_iter(AWKWARD.split('|')), max)
}

/// Numbers of every length are about as likely.
pub fn any_width() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64).prop_map(|(number, shift)| number >> shift)
}

/// `text` with one or two stretches replaced by noise.
pub fn mutant(text: String) -> BoxedStrategy<String> {
    let edits = vec((any::<Index>(), select(&[0, 0, 1, 1, 3, 40]), noise(2)), 1..=2);
    let apply = move |edits: Vec<(Index, usize, String)>| {
        let mut chars: Vec<char> = text.chars().collect();
        for (start, length, noise) in edits {
            let start = start.index(chars.len() + 1);
            chars.splice(start..chars.len().min(start + length), noise.chars());
        }
        String::from_iter(chars)
    };
    edits.prop_map(apply).boxed()
}

pub fn any_json(depth: u32) -> BoxedStrategy<Json> {
    let leaf = prop_oneof![
        select(vec![json!(null), json!(true), json!(0), json!(-1), json!(0.5), json!(1e300)]),
        (any::<i64>(), 0..64).prop_map(|(number, shift)| json!(number >> shift)),
        noise(3).prop_map(Json::from),
    ];
    let branch = |inner: BoxedStrategy<Json>| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Json::from_iter),
            vec((noise(2), inner), 0..4).prop_map(Json::from_iter),
        ]
    };
    leaf.prop_recursive(depth, 16, 3, branch).boxed()
}

/// Each value in `json`, with its JSON pointer.
fn places(json: &Json, pointer: &str) -> Vec<(String, Json)> {
    let mut found = vec![(pointer.to_owned(), json.clone())];
    for (index, item) in json.as_array().into_iter().flatten().enumerate() {
        found.extend(places(item, &format!("{pointer}/{index}")));
    }
    for (key, value) in json.as_object().into_iter().flatten() {
        found.extend(places(value, &format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"))));
    }
    found
}

/// `json` with one value damaged or replaced.
pub fn json_mutant(json: Json) -> BoxedStrategy<Json> {
    let damage = |(pointer, value): (String, Json)| {
        let replacement = match value {
            Json::String(text) => {
                prop_oneof![3 => mutant(text).prop_map(Json::from), 2 => any_json(2)].boxed()
            }
            _ => any_json(2),
        };
        (Just(pointer), replacement)
    };
    let damages = select(places(&json, "")).prop_flat_map(damage);
    let apply = move |(pointer, replacement): (String, Json)| {
        let mut json = json.clone();
        *json.pointer_mut(&pointer).expect("the pointer was found in it") = replacement;
        json
    };
    damages.prop_map(apply).boxed()
}
