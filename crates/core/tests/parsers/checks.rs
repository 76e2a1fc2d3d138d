//! The small languages inside a Check and a Canary.

use jiff::civil::date;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;
use proptest::sample::select;
use regex::Regex;
use serde_json::json;
use slipway_core::gate::template::{Escape, Values, fill, fill_url, validate, validate_query};
use slipway_core::spec::{CanarySpec, Condition, GrpcCheck, Hours, WindowCheck};

use crate::property::{check, check_mutants, joined, noise};
use crate::{accepted, read};

fn values(version: &str) -> Values<'_> {
    Values { namespace: "n", workload: "w", version, revision: "r" }
}

#[test]
fn a_condition_compares_as_its_operator_says() {
    let number = || prop_oneof![4 => select(&[0.0, -1.5, 1e-300, f64::MAX]), 1 => 0.0..1.0];
    let comparisons = (select(&["<", "<=", ">", ">=", "=="]), select(&["", " "]), number(), number());
    check(1000, comparisons, |&(operator, gap, threshold, value)| {
        let condition: Condition = format!("{gap}{operator}{gap}{threshold:e}").parse().unwrap();
        let sign = ['<', '=', '>'][(value.total_cmp(&threshold) as i8 + 1) as usize];
        assert_eq!(condition.holds(value), operator.contains(sign));
    });
    check_mutants(&["< 0.01", ">=1e3", "==-1"], |text| {
        if let Some(condition) = accepted(text.parse::<Condition>()) {
            assert_eq!(condition.to_string().parse(), Ok(condition));
        }
    });
}

#[test]
fn a_value_comes_out_of_a_url_or_a_body_as_it_went_in() {
    check(1000, (joined(&["a", "$", r"\\", r"\"], 2), noise(4)), |(before, value)| {
        if let Some(url) = accepted(fill_url("http://h/${version}/?v=${version}", &values(value))) {
            let url = url::Url::parse(&url).unwrap();
            assert_eq!(url.path_segments().unwrap().count(), 2);
            assert_eq!(Vec::from_iter(url.query_pairs()), [("v".into(), value.into())]);
        }
        let body = format!("\"{before}${{version}}\"");
        match serde_json::from_str::<String>(&format!("\"{before}\"")) {
            Ok(before) => {
                assert_eq!(validate(&body), Ok(()));
                assert_eq!(
                    serde_json::from_str(&fill(&body, &values(value), Escape::Json)).ok(),
                    Some(before + value)
                );
            }
            Err(_) => assert!(before.contains(['a', '$']) || validate(&body).is_err()),
        }
    });
    check_mutants(&["a${version}b${workload}"], |text| {
        if accepted(validate(text)).is_some() {
            assert!(!fill(text, &values("v"), Escape::Url).contains("${"));
        }
    });
}

#[test]
fn no_value_changes_the_structure_of_an_accepted_query() {
    // PromQL's strings and comments.
    let opaque = Regex::new(r#"(?s)"(\\.|[^"\\])*"|'(\\.|[^'\\])*'|`[^`]*`|#[^\r\n]*"#).unwrap();
    let text = || joined(&["\"", "\"", "'", "`", "\\", "#", "\n", "\r", "=~", "é", "${1}"], 3);
    let queries = (text(), text()).prop_map(|(before, within)| format!("{before}\"{within}${{version}}\""));
    check(3000, (queries, noise(2).prop_map(|noise| format!("\"{noise}"))), |(query, value)| {
        let outline =
            |value| opaque.replace_all(&fill(query, &values(value), Escape::Query), "_").into_owned();
        assert!(accepted(validate_query(query)).is_none() || outline(value) == outline("v"));
    });
    for (query, filled) in [("a=~ # b\n\"${version}\"", r#""1\\.2""#), ("a= # ~\n\"${version}\"", r#""1.2""#)]
    {
        assert!(fill(query, &values("1.2"), Escape::Query).ends_with(filled), "{query}");
    }
}

#[test]
fn an_accepted_address_has_a_port_and_a_canarys_has_no_placeholder() {
    check_mutants(
        &["db.shop:443", "db:+443", "[::1]:80", "${namespace}.svc:1", "http://h/${version}"],
        |text| {
            if accepted(read::<GrpcCheck>(json!({"address": text}))).is_some() {
                let url = url::Url::parse(&format!("x://{}", fill_url(text, &values("v")).unwrap())).unwrap();
                assert!(url.port().is_some_and(|port| port > 0));
            }
            for spec in [
                json!({"targets": {"tcp": [text]}}),
                json!({"targets": {"http": [text]}}),
                json!({"url": text}),
            ] {
                assert!(accepted(read::<CanarySpec>(spec)).is_none() || !text.contains("${"));
            }
        },
    );
}

#[test]
fn a_time_of_day_is_on_the_clock_and_only_an_end_may_be_24_00() {
    let clock = Regex::new("^([01]?[0-9]|2[0-3]):[0-5][0-9]$").unwrap();
    check_mutants(&["09:30", "9:05", "23:59", "24:00"], |text| {
        let takes = |key: &str| accepted(read::<Hours>(json!({key: text}))).is_some();
        assert_eq!(
            (takes("from"), takes("to")),
            (clock.is_match(text), clock.is_match(text) || text == "24:00")
        );
    });
}

#[test]
fn an_accepted_freeze_ends_when_its_author_meant() {
    let end = |to: &str| {
        // Five hours behind UTC, all year.
        let spec = json!({"timeZone": "Etc/GMT+5", "freezes": [{"from": "1970-01-01", "to": to}]});
        accepted(read::<WindowCheck>(spec))
            .map(|window| window.freezes[0].period(&window.zone()).unwrap().end)
    };
    check(200, 1..60_000i64, |&days| {
        let day = date(1970, 1, 1) + SignedDuration::from_hours(days * 24);
        let hour = |hour: i64| Some(Timestamp::UNIX_EPOCH + SignedDuration::from_hours(days * 24 + hour));
        for (time, expected) in
            [("", 29), ("T18:00", 23), (" 18:00", 23), ("T18:00Z", 18), ("T18:00+02:00", 16)]
        {
            assert_eq!(end(&format!("{day}{time}")), hour(expected), "{time}");
        }
        assert_eq!(end(&format!("+00{day}")), hour(29));
        assert_eq!(end(&format!("{day}T18:00[Asia/Tokyo]")), None);
    });
    check_mutants(&["2026-12-24", "2026-12-24T18:00+01:00", "9999-12-30T20:00"], |text| _ = end(text));
}
