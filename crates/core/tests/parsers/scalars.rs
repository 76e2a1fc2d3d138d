//! Quantities, numbers, durations, names, trace contexts and what is kept on nodes.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use regex::Regex;
use serde_json::json;
use slipway_core::cluster::Node;
use slipway_core::drain::{ANNOTATION, Record};
use slipway_core::fleet::taints::{stamp_of, stamped};
use slipway_core::names;
use slipway_core::quantity::Quantity;
use slipway_core::taint::{Taint, TaintEffect};
use slipway_core::time::parse_duration;
use slipway_core::trace::Context;

use crate::property::{any_width, check, check_mutants};
use crate::{accepted, read};

fn whole(pattern: &str) -> Regex {
    Regex::new(&format!("^(?:{pattern})$")).unwrap()
}

#[test]
fn a_quantity_is_its_exact_amount_rounded_up_however_many_zeros_pad_it() {
    let decimal =
        [("n", 0), ("u", 3), ("m", 6), ("", 9), ("k", 12), ("G", 18), ("E", 27), ("e-2", 7), ("E3", 12)];
    let binary = [("Ki", 10), ("Mi", 20), ("Gi", 30), ("Ti", 40), ("Pi", 50), ("Ei", 60)];
    let mut nanos = decimal.map(|(suffix, tens)| (suffix, 10u128.pow(tens))).to_vec();
    nanos.extend(binary.map(|(suffix, twos)| (suffix, 1_000_000_000 << twos)));
    let parts = (any::<u32>(), 0..32u32, select(nanos), 0..50usize);
    let quantities = parts.prop_map(|(micros, shift, (suffix, nanos), zeros)| {
        let (micros, zeros) = (micros >> shift, "0".repeat(zeros));
        let text = format!("{zeros}{}.{:06}{zeros}{suffix}", micros / 1_000_000, micros % 1_000_000);
        (text, (u128::from(micros) * nanos).div_ceil(10u128.pow(12)))
    });
    check(2000, quantities, |(text, millis)| {
        let quantity: Quantity = text.parse().unwrap();
        let expected = [*millis, millis.div_ceil(1000)].map(|amount| amount.min(1 << 52) as i64);
        assert_eq!([quantity.millis(), quantity.units()], expected);
    });
    let grammar = whole(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([numkMGTPE]|[KMGTPE]i|[eE]([+-]?[0-9]+))?");
    check_mutants(&["500m", "1.5Gi", "+1e3", ".5"], |text| {
        let exponent = grammar.captures(text).map(|parts| parts.get(3).map_or("0", |found| found.as_str()));
        let valid = exponent.is_some_and(|exponent| exponent.parse::<i16>().is_ok());
        assert_eq!(accepted(text.parse::<Quantity>()).is_some(), valid);
    });
}

#[test]
fn an_integer_is_read_exactly_or_refused() {
    let integers = (any::<i64>(), 24..64u32).prop_map(|(number, shift)| number >> shift);
    check(1000, (integers, 0..400usize), |&(n, places)| {
        let zeros = "0".repeat(places);
        for text in [format!("{n}"), format!("{n}.0{zeros}"), format!("{n}.{zeros}e0")] {
            assert_eq!(accepted(read(json!(text))), i32::try_from(n).ok(), "{text}");
            assert_eq!(accepted(read(json!(text))), u32::try_from(n).ok().filter(|n| *n < 1 << 31), "{text}");
        }
        for text in [format!("{n}.{zeros}1"), format!("1e-{}", places + 1), format!("0{}", n.abs())] {
            assert_eq!(accepted(read::<i32>(json!(text))), None, "{text}");
        }
    });
    assert_eq!(["1.5e3", "1500e-2", "0e-9"].map(|text| read(json!(text))), [Ok(1500), Ok(15), Ok(0)]);
}

#[test]
fn a_duration_is_the_sum_of_its_parts() {
    let count = || proptest::option::of((0..100_000u64, 0..17u32).prop_map(|(count, shift)| count >> shift));
    let durations = [count(), count(), count(), count()].prop_map(|counts| {
        let (mut text, mut sum) = (String::new(), 0);
        for (count, (unit, millis)) in
            counts.into_iter().zip([("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)])
        {
            if let Some(count) = count {
                text += &format!("{count}{unit}");
                sum += count * millis;
            }
        }
        (text, sum)
    });
    check(2000, durations, |(text, millis)| {
        let valid = !text.is_empty() && *millis <= 3650 * 86_400_000;
        assert_eq!(accepted(parse_duration(text)), valid.then(|| Duration::from_millis(*millis)));
    });
    check_mutants(&["0", "1h30m", "1.5s", "250ms"], |text| {
        if let Some(duration) = accepted(parse_duration(text)) {
            assert_eq!(parse_duration(&format!("{}ns", duration.as_nanos())), Ok(duration));
        }
    });
}

#[test]
fn names_selectors_and_taints_follow_the_patterns_of_kubernetes() {
    let (dns, word) = ("[a-z0-9]([-a-z0-9]*[a-z0-9])?", "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?");
    let dotted = format!(r"{dns}(\.{dns})*");
    let [label, subdomain, key, value] =
        [dns, &dotted, &format!("({dotted}/)?{word}"), &format!("({word})?")].map(whole);
    let (long, longest) = ("a".repeat(63), "a".repeat(253));
    check_mutants(
        &["a", "web-1.shop", "example.com/Tier_1", &long, &longest, &format!("{longest}/a")],
        |text| {
            let is_key = key.is_match(text) && text.find('/').unwrap_or(0) <= 253;
            let selector = |json| read::<slipway_core::selector::Selector>(json).map(drop);
            let taint =
                |key, value| read::<Taint>(json!({"key": key, "value": value, "effect": "NoExecute"}));
            let verdicts = [
                (names::namespace(text), label.is_match(text) && text.len() <= 63),
                (names::object(text), subdomain.is_match(text) && text.len() <= 63),
                (names::subdomain(text), subdomain.is_match(text) && text.len() <= 253),
                (names::object(&names::slug(text)), true),
                (selector(json!({"matchLabels": {text: "a"}})), is_key),
                (selector(json!({"matchExpressions": [{"key": text, "operator": "Exists"}]})), is_key),
                (taint(text, "a").map(drop), is_key),
                (taint("a", text).map(drop), value.is_match(text)),
            ];
            for (row, (verdict, valid)) in verdicts.into_iter().enumerate() {
                assert_eq!(accepted(verdict).is_some(), valid, "row {row}");
            }
        },
    );
}

#[test]
fn a_trace_context_reads_back_and_follows_the_w3c_grammar() {
    let contexts =
        (any::<u128>(), 0..128u32, any_width(), any::<bool>()).prop_map(|(trace, shift, span, sampled)| {
            Context { trace: u128::max(trace >> shift, 1), span: span.max(1), sampled }
        });
    check(500, contexts, |context| assert_eq!(Context::parse(&context.to_string()), Some(*context)));
    let ids = "[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}";
    let grammar = whole(&format!("00-{ids}|(0[1-9a-f]|[1-9a-e][0-9a-f]|f[0-9a-e])-{ids}(?s:-.*)?"));
    let samples = [("00", ""), ("00", "-more"), ("ff", ""), ("01", "-more")]
        .map(|(version, more)| format!("{version}-{:032x}-{:016x}-03{more}", 1, 1));
    check_mutants(&samples.each_ref().map(String::as_str), |text| {
        let has_ids = || text.split('-').skip(1).take(2).all(|id| id.contains(|c| c != '0'));
        assert_eq!(Context::parse(text).is_some(), grammar.is_match(text.trim()) && has_ids());
    });
}

#[test]
fn what_is_kept_on_a_node_reads_back_as_it_was_written() {
    let record_of = |text: &str| {
        let annotations = [(ANNOTATION.to_owned(), text.to_owned())].into();
        Record::of(&Node { annotations, instance: Some("i-1".into()), ..Default::default() })
    };
    let stored = r#"{"step":"Evicting","since":"2026-01-02T03:04:05.6Z","reason":{"Requested":"ann"},"group":"g","autoScalingGroup":"a","instance":"i-1","decrement":true,"addedLabel":false,"volumes":["v"]}"#;
    assert_eq!(serde_json::to_string(&record_of(stored)).unwrap(), stored);
    check_mutants(&[stored], |text| {
        if let Some(record) = record_of(text) {
            assert_eq!(record.instance, "i-1");
            assert_eq!(record_of(&serde_json::to_string(&record).unwrap()), Some(record));
        }
    });
    check_mutants(&["1767322800"], |text| {
        if let Some(time) = stamp_of(&Taint::new("k", text, TaintEffect::NoSchedule)) {
            assert_eq!(stamped("k", TaintEffect::NoSchedule, time).value().parse(), text.parse::<i64>());
        }
    });
}
