//! Other people's text, made safe to show and short enough to store.

/// `text` in double quotes, with control characters escaped and a long value cut.
pub fn quote(text: &str) -> String {
    format!("{:?}", shorten(text, 100))
}

/// At most `max` characters, ending in an ellipsis where some were cut.
pub fn shorten(text: &str, max: usize) -> String {
    match text.chars().nth(max) {
        Some(_) => text.chars().take(max.saturating_sub(1)).chain(['…']).collect(),
        None => text.to_owned(),
    }
}

/// One line that cannot move a terminal's cursor, recolour it or reorder what it shows.
pub fn printable(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\n' | '\t' => line.push(' '),
            c if is_unsafe(c) => line.extend(c.escape_unicode()),
            c => line.push(c),
        }
    }
    line
}

/// Control characters and bidirectional overrides.
pub fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Up to its first dot, which is enough for `explain` and `drain`.
pub fn short_node_name(node: &str) -> &str {
    node.split_once('.').map_or(node, |(host, _domain)| host)
}

/// "1 pod", "2 pods".
pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// The first `max` items, then how many more there are.
pub fn list<T: AsRef<str>>(items: &[T], max: usize) -> String {
    let shown = items.iter().take(max).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    match items.len().saturating_sub(max) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// The candidate that `typed` most resembles.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = shorten(typed, 100).to_lowercase();
    let likeness = |name: &str| strsim::jaro_winkler(&typed, &name.to_lowercase());
    candidates.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// A short hex digest of `parts`. Each is length-prefixed, so that no two lists share an input.
pub fn digest<T: AsRef<[u8]>>(parts: impl IntoIterator<Item = T>, hex_digits: usize) -> String {
    use sha2::Digest;
    let mut hash = sha2::Sha256::new();
    for part in parts {
        hash.update((part.as_ref().len() as u64).to_be_bytes());
        hash.update(part);
    }
    hex::encode(hash.finalize()).chars().take(hex_digits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_cannot_reach_a_terminal() {
        assert_eq!(printable("a\u{1b}[2J\nb\u{202e}é"), "a\\u{1b}[2J b\\u{202e}é");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!(shorten("ééééé", 3), "éé…");
        assert_eq!(shorten("ééé", 3), "ééé");
    }

    #[test]
    fn moving_a_boundary_changes_the_digest() {
        assert_ne!(digest(["ab", "c"], 16), digest(["a", "bc"], 16));
    }
}
