//! A regular expression in a spec.

use regex::{Regex, RegexBuilder};

use crate::text::quote;

const MAX_COMPILED_BYTES: usize = 256 << 10;

/// It matches anywhere in a text unless it is anchored. The default matches nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Pattern(Option<Regex>);

impl Pattern {
    pub fn parse(text: &str) -> Result<Pattern, String> {
        match RegexBuilder::new(text).size_limit(MAX_COMPILED_BYTES).build() {
            Ok(regex) => Ok(Pattern(Some(regex))),
            Err(error) => {
                // The lines before the last one repeat the pattern and point into it.
                let error = error.to_string();
                let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                Err(format!("{} is not a regular expression: {cause}", quote(text)))
            }
        }
    }

    pub fn matches(&self, text: &str) -> bool {
        self.0.as_ref().is_some_and(|regex| regex.is_match(text))
    }

    pub fn as_str(&self) -> &str {
        self.0.as_ref().map_or("", Regex::as_str)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Pattern) -> bool {
        self.as_str() == other.as_str()
    }
}
