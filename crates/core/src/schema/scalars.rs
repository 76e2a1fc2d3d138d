//! Single values, and the rules for numbers.

use std::fmt::Display;
use std::time::Duration;

use super::{Field, Pattern, Reader, Shape, found};
use crate::document::Node;
use crate::names::Verdict;
use crate::quantity::Quantity;
use crate::text::{is_unsafe, quote};

const MAX_TEXT_BYTES: usize = 32 << 10;

impl Reader {
    pub fn scalar<T>(&mut self, node: Option<&Node>, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let parsed = match node.map(|node| (node, node.text())) {
            None => Err("this field is required".to_owned()),
            Some((node, None)) => Err(format!("expected a single value, found {}", found(node))),
            Some((_, Some(text))) => parse(text),
        };
        match parsed {
            Ok(value) => Some(value),
            Err(message) => {
                self.problem(message);
                None
            }
        }
    }
}

macro_rules! scalar {
    ($($ty:ty, $shape:expr, $parse:expr;)+) => {$(
        impl Field for $ty {
            type Leaf = Self;

            fn shape() -> Shape {
                $shape
            }

            fn read(node: Option<&Node>, at: &mut Reader) -> Self {
                at.scalar(node, $parse).unwrap_or_default()
            }

            fn audit(&self, at: &mut Reader, rule: &dyn Fn(&Self) -> Verdict) {
                at.verdict(rule(self));
            }
        }
    )+};
}

scalar! {
    String, Shape::Text("text"), parse_text;
    bool, Shape::Bool, parse_bool;
    u32, Shape::Integer, |text| parse_integer(text, 0).map(i32::unsigned_abs);
    i32, Shape::Integer, |text| parse_integer(text, i32::MIN);
    f64, Shape::Number, parse_number;
    Duration, Shape::Text("duration"), crate::time::parse_duration;
    Quantity, Shape::Text("quantity"), str::parse;
    Pattern, Shape::Text("regular expression"), |text| Pattern::parse(&parse_text(text)?);
}

pub(super) fn parse_text(text: &str) -> Result<String, String> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(format!("longer than {} KiB", MAX_TEXT_BYTES >> 10));
    }
    // YAML can hold U+FFFE and U+FFFF only as escapes, which the stored JSON would not keep.
    let is_refused =
        |c| (is_unsafe(c) && !matches!(c, '\n' | '\r' | '\t')) || matches!(c, '\u{fffe}' | '\u{ffff}');
    match text.chars().find(|&c| is_refused(c)) {
        Some(c) => Err(format!("holds the control character {}", c.escape_unicode())),
        None => Ok(text.to_owned()),
    }
}

/// Kubernetes reads YAML 1.1, so its users may also write yes, no, on and off.
pub(super) fn parse_bool(text: &str) -> Result<bool, String> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{} is not true or false", quote(text))),
    }
}

pub(super) fn parse_number(text: &str) -> Result<f64, String> {
    let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
    number.ok_or_else(|| format!("{} is not a number; write it like 0.5", quote(text)))
}

pub(super) fn parse_integer(text: &str, min: i32) -> Result<i32, String> {
    let digits = text.trim_start_matches(['+', '-']);
    if digits.len() > 1 && digits.starts_with('0') && digits.bytes().all(|b| b.is_ascii_digit()) {
        return Err(format!("{} could be octal or decimal; remove the leading zero", quote(text)));
    }
    let number = match parse_number(text) {
        Ok(number) if is_whole(digits) => number,
        _ => return Err(format!("{} is not a whole number", quote(text))),
    };
    if number < f64::from(min) || number > f64::from(i32::MAX) {
        return Err(format!("{} is not between {min} and {}", quote(text), i32::MAX));
    }
    Ok(number as i32)
}

/// Judged on the digits, because a float rounds a small enough fraction away.
fn is_whole(number: &str) -> bool {
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let point = mantissa.find('.').unwrap_or(mantissa.len()) as i64;
    let significant = mantissa.replace('.', "").trim_end_matches('0').len() as i64;
    significant == 0 || exponent.parse::<i64>().is_ok_and(|exponent| significant - point <= exponent)
}

pub fn between<T: PartialOrd + Display>(min: T, max: T) -> impl Fn(&T) -> Verdict {
    move |n| {
        if (&min..=&max).contains(&n) { Ok(()) } else { Err(format!("{n} is not between {min} and {max}")) }
    }
}

pub fn fraction(number: &f64) -> Verdict {
    between(0.0, 1.0)(number)
}

pub fn above_zero<T: PartialOrd + Default>(value: &T) -> Verdict {
    if *value > T::default() { Ok(()) } else { Err("must be above zero".into()) }
}
