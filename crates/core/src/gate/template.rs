//! `${workload}` and its kin in a check. The values come from pods, so each use escapes them.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::Revision;
use crate::names::Verdict;
use crate::text::quote;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub namespace: &'a str,
    pub workload: &'a str,
    pub version: &'a str,
    pub revision: &'a str,
}

pub(super) const NAMES: [&str; 5] = ["namespace", "workload", "version", "revision", "image"];

/// What placeholders are filled from.
pub trait Lookup {
    fn get(&self, name: &str) -> Option<&str>;
}

impl Lookup for Values<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        match name {
            "namespace" => Some(self.namespace),
            "workload" => Some(self.workload),
            "version" => Some(self.version),
            "revision" => Some(self.revision),
            _ => None,
        }
    }
}

impl Lookup for Revision {
    fn get(&self, name: &str) -> Option<&str> {
        match name {
            "namespace" => Some(&self.identity.namespace),
            "workload" => Some(&self.identity.workload),
            "version" => Some(&self.identity.version),
            "revision" => Some(&self.id),
            "image" => Some(self.main_image()),
            _ => None,
        }
    }
}

/// The same text for every placeholder.
pub(crate) struct Example<'a>(pub &'a str);

impl Lookup for Example<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        NAMES.contains(&name).then_some(self.0)
    }
}

#[derive(Clone, Copy)]
pub enum Escape {
    Url,
    /// Inside a double-quoted string of JSON.
    Json,
    /// Inside a double-quoted string of PromQL; after `=~` or `!~`, as a literal in a pattern.
    Query,
}

/// Each placeholder's offset and name.
pub(super) fn placeholders(template: &str) -> impl Iterator<Item = (usize, &str)> {
    template.match_indices("${").filter_map(|(at, _)| Some((at, template[at + 2..].split_once('}')?.0)))
}

pub fn fill(template: &str, values: &impl Lookup, escape: Escape) -> String {
    let (mut out, mut copied) = (String::new(), 0);
    let mut scanner = Scanner::default();
    for (at, name) in placeholders(template) {
        let Some(value) = values.get(name) else { continue };
        out.push_str(&template[copied..at]);
        copied = at + "${}".len() + name.len();
        out.push_str(&match escape {
            Escape::Url => utf8_percent_encode(value, RESERVED).to_string(),
            Escape::Query if scanner.open_quote(template, at).is_some_and(|quote| quote.is_pattern) => {
                inside_quotes(&regex::escape(value))
            }
            Escape::Json | Escape::Query => inside_quotes(value),
        });
    }
    out + &template[copied..]
}

/// The URL with its values filled in. URL parsers resolve `..` even when it is percent-encoded,
/// so such a value cannot be escaped and is refused.
pub fn fill_url(template: &str, values: &impl Lookup) -> Result<String, String> {
    match placeholders(template).find(|(_, name)| matches!(values.get(name), Some("." | ".."))) {
        Some((_, name)) => Err(format!("the {name} consists of dots, which cannot stand in a URL")),
        None => Ok(fill(template, values, Escape::Url)),
    }
}

fn inside_quotes(value: &str) -> String {
    let quoted = serde_json::Value::from(value).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

#[derive(Clone, Copy)]
struct Quote {
    /// `#` for a comment.
    mark: char,
    is_pattern: bool,
}

/// Reads a query once from left to right, however many placeholders it has.
#[derive(Default)]
struct Scanner {
    read: usize,
    open: Option<char>,
    escaped: bool,
    is_pattern: bool,
}

impl Scanner {
    /// The string or comment that is open at `offset`, which must not be before the last one.
    fn open_quote(&mut self, query: &str, offset: usize) -> Option<Quote> {
        for c in query[self.read..offset].chars() {
            match (self.open, c) {
                _ if self.escaped => self.escaped = false,
                (Some('"' | '\''), '\\') => self.escaped = true,
                (Some('#'), '\n' | '\r') => self.open = None,
                (Some(mark @ ('"' | '\'' | '`')), _) if c == mark => {
                    (self.open, self.is_pattern) = (None, false)
                }
                (None, '"' | '\'' | '`' | '#') => self.open = Some(c),
                (None, _) if !c.is_whitespace() => self.is_pattern = c == '~',
                _ => {}
            }
        }
        self.read = offset;
        self.open.map(|mark| Quote { mark, is_pattern: self.is_pattern })
    }
}

pub fn validate(template: &str) -> Verdict {
    if template.rsplit('}').next().is_some_and(|tail| tail.contains("${")) {
        return Err("a ${ is not closed; write it like ${version}".into());
    }
    placeholders(template).try_for_each(|(at, name)| validate_placeholder(&template[..at], name))
}

fn validate_placeholder(before: &str, name: &str) -> Verdict {
    if !NAMES.contains(&name) {
        return Err(format!("{} is not one of {}", quote(name), NAMES.join(", ")));
    }
    if before.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1 {
        return Err(format!("the backslash before ${{{name}}} would undo its escaping; remove or double it"));
    }
    Ok(())
}

pub fn validate_query(query: &str) -> Verdict {
    crate::names::not_blank(query)?;
    let mut scanner = Scanner::default();
    // `${1}` is PromQL's own, in label_replace.
    for (at, name) in placeholders(query).filter(|(_, name)| name.parse::<u8>().is_err()) {
        validate_placeholder(&query[..at], name)?;
        if scanner.open_quote(query, at).is_none_or(|quote| quote.mark != '"') {
            return Err(format!("${{{name}}} must stand inside double quotes, where it can be escaped"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const AWKWARD: Values<'static> = Values {
        namespace: "..",
        workload: r#"a"} or up{b="\"#,
        version: "1.2+x/y?z#${revision}",
        revision: "r",
    };

    #[test]
    fn a_query_with_very_many_placeholders_is_read_in_one_pass() {
        let query = format!("up{{a=\"{}\"}}", "${revision}".repeat(100_000));
        let started = std::time::Instant::now();
        assert!(validate_query(&query).is_ok());
        assert_eq!(fill(&query, &AWKWARD, Escape::Query).matches('r').count(), 100_000);
        // A pass for each placeholder takes minutes.
        assert!(started.elapsed().as_secs() < 20);
    }

    #[test]
    fn a_value_stays_one_part_of_a_url() {
        let url = fill_url("http://h/${version}?r=${revision}", &AWKWARD);
        assert_eq!(url.unwrap(), "http://h/1.2%2Bx%2Fy%3Fz%23%24%7Brevision%7D?r=r");
        assert!(fill_url("http://h/a/${namespace}/b", &AWKWARD).is_err());
    }

    #[test]
    fn a_value_stays_one_string_of_a_query() {
        assert_eq!(fill(r#"up{a="${workload}"}"#, &AWKWARD, Escape::Query), r#"up{a="a\"} or up{b=\"\\"}"#);
        assert_eq!(fill(r#"up{a=~"${namespace}-.*"}"#, &AWKWARD, Escape::Query), r#"up{a=~"\\.\\.-.*"}"#);
    }

    #[test]
    fn a_query_may_use_values_only_where_they_can_be_escaped() {
        assert!(validate_query(r#"label_replace(up{a="${workload}"}, "b", "${1}", "a", "(.*)")"#).is_ok());
        for query in
            ["${workload}_total", "up{a='${workload}'}", r#"up{a="${nope}"}"#, "up # \"\n or ${version}"]
        {
            assert!(validate_query(query).is_err(), "{query}");
        }
    }
}
