//! What tells one revision from another.

use std::collections::BTreeSet;
use std::fmt;

use super::image::Image;
use super::template::Values;
use crate::text::{digest, printable, shorten};

/// The prefixes of revision ids. Any change that could give a pod another id needs a new prefix.
const BY_IMAGES: &str = "v1";
const BY_TEMPLATE: &str = "t1";
pub const MAX_NAME_CHARS: usize = 253;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Identity {
    pub namespace: String,
    pub workload: String,
    pub version: String,
    pub images: Vec<String>,
}

impl Identity {
    pub fn id(&self, cluster: &str) -> String {
        let parts = [cluster, &self.namespace, &self.workload, &self.version];
        format!("{BY_IMAGES}-{}", digest(parts.into_iter().chain(self.images.iter().map(String::as_str)), 24))
    }

    /// The id under `revision: template`. With an empty digest, that of [`Identity::id`].
    pub fn id_with_template(&self, cluster: &str, template_digest: &str) -> String {
        let id = self.id(cluster);
        if template_digest.is_empty() {
            return id;
        }
        format!("{BY_TEMPLATE}-{}", digest([id.as_str(), template_digest], 24))
    }

    pub fn repositories(&self) -> BTreeSet<&str> {
        self.images.iter().map(|image| Image::parse(image).repository).collect()
    }

    pub fn values<'a>(&'a self, id: &'a str) -> Values<'a> {
        Values { namespace: &self.namespace, workload: &self.workload, version: &self.version, revision: id }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{} {}", self.namespace, self.workload, self.version)
    }
}

/// Annotations may hold any text. A name that had to be cut keeps a digest, so that it stays distinct.
pub(super) fn tidy(text: &str) -> String {
    let line = printable(text);
    if line.chars().count() <= MAX_NAME_CHARS {
        line
    } else {
        shorten(&line, MAX_NAME_CHARS - 16) + &digest([text], 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stored passes are found by this id, so it may never change under the same prefix.
    #[test]
    fn the_id_of_a_revision_is_fixed() {
        let images = vec!["web:1".into()];
        let identity =
            Identity { namespace: "shop".into(), workload: "web".into(), version: "1".into(), images };
        assert_eq!(identity.id("default"), "v1-d01a775cc82b8b8ecf430be8");
        assert_eq!(identity.id_with_template("default", "ab"), "t1-96225ce46314e0ff27d6027c");
    }
}
