//! Keyset paging, shared by every list.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;

use crate::error::{Error, Result};

const DEFAULT_SIZE: u32 = 100;
const MAX_SIZE: u32 = 500;
/// Under the 4 MiB that gRPC clients accept by default.
const MAX_BYTES: usize = 3 << 20;

pub struct Page {
    size: usize,
    /// The key of the previous page's last item. Empty on the first page.
    pub after: String,
}

pub fn bad_token() -> Error {
    Error::field("pageToken", "this is not a token from an earlier page of this list")
}

impl Page {
    pub fn new(size: u32, token: &str) -> Result<Page> {
        let after = BASE64.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let after = after.and_then(|text| {
            if token.is_empty() { Some(text) } else { text.strip_prefix("p:").map(str::to_owned) }
        });
        let size = if size == 0 { DEFAULT_SIZE } else { size.min(MAX_SIZE) };
        Ok(Page { size: size as usize, after: after.ok_or_else(bad_token)? })
    }

    /// The first page, at the greatest size.
    pub fn longest() -> Page {
        Page { size: MAX_SIZE as usize, after: String::new() }
    }

    /// For lists that count up.
    pub fn beyond(&self) -> Result<i64> {
        if self.after.is_empty() { Ok(0) } else { self.before() }
    }

    /// For lists that count down.
    pub fn before(&self) -> Result<i64> {
        if self.after.is_empty() { Ok(i64::MAX) } else { self.after.parse().map_err(|_| bad_token()) }
    }

    /// One more than is returned, to learn whether another page follows.
    pub fn limit(&self) -> i64 {
        self.size as i64 + 1
    }

    /// The page's items and the next token, from items paired with their keys.
    pub fn cut<K: ToString, M: prost::Message>(&self, mut items: Vec<(K, M)>) -> (Vec<M>, String) {
        let mut bytes = 0;
        let fitting = items.iter().take(self.size).take_while(|(_, item)| {
            bytes += item.encoded_len();
            bytes <= MAX_BYTES
        });
        let kept = fitting.count().max(1);
        let token =
            (items.len() > kept).then(|| BASE64.encode(format!("p:{}", items[kept - 1].0.to_string())));
        items.truncate(kept);
        (items.into_iter().map(|(_, item)| item).collect(), token.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_set;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::property::{check, check_mutants, noise};

    #[test]
    fn following_the_tokens_gives_each_item_once() {
        let keys = btree_set(noise(3).prop_map(|noise| noise + "k"), 1..=12);
        check(200, (select(&[0, 1, 3, u32::MAX]), keys), |(size, keys)| {
            let (mut seen, mut token) = (Vec::new(), String::new());
            while seen.is_empty() || (!token.is_empty() && seen.len() <= keys.len()) {
                let page = Page::new(*size, &token).unwrap();
                let rows = keys.iter().filter(|key| **key > page.after).take(page.limit() as usize);
                let (items, next) = page.cut(rows.map(|key| (key, key.clone())).collect());
                seen.extend(items);
                token = next;
            }
            assert_eq!(seen, Vec::from_iter(keys.clone()));
        });
    }

    #[test]
    fn a_damaged_token_is_refused_unless_it_names_a_key() {
        check_mutants(&["p:42", "cDo0Mg"], |text| {
            let page = Page::new(1, &BASE64.encode(text)).ok();
            assert_eq!(
                page.map(|page| page.after).as_deref(),
                text.strip_prefix("p:").or(text.is_empty().then_some(""))
            );
            if let Err(error) = Page::new(1, text).and_then(|page| page.before()) {
                assert!(error.to_string().starts_with("pageToken: "));
            }
        });
    }
}
