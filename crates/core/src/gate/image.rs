//! Image references.

use std::fmt;
use std::str::FromStr;

use crate::text::quote;

const MAX_REFERENCE_BYTES: usize = 512;

/// An image's name, taken apart. One with neither tag nor digest has the tag `latest`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Image<'a> {
    /// With its registry, unless that is Docker Hub.
    pub repository: &'a str,
    pub tag: Option<&'a str>,
    pub digest: Option<&'a str>,
}

impl<'a> Image<'a> {
    pub fn parse(text: &'a str) -> Image<'a> {
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(digest)),
            None => (text, None),
        };
        let (repository, tag) = match name.rsplit_once(':') {
            Some((repository, tag)) if !tag.contains('/') => (repository, Some(tag)),
            _ if digest.is_some() => (name, None),
            _ => (name, Some("latest")),
        };
        let repository = repository.strip_prefix("docker.io/").unwrap_or(repository);
        Image { repository: repository.strip_prefix("library/").unwrap_or(repository), tag, digest }
    }

    /// Its tag, else its digest.
    pub fn version(self) -> &'a str {
        self.tag.or(self.digest).unwrap_or_default()
    }

    fn base_name(self) -> &'a str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }
}

/// An image with neither has the tag `latest`.
pub fn tag_and_digest(image: &str) -> (Option<&str>, Option<&str>) {
    let image = Image::parse(image);
    (image.tag, image.digest)
}

/// The last part of an image's repository, which a move to a mirror leaves as it is.
pub fn base_name(image: &str) -> &str {
    Image::parse(image).base_name()
}

/// Whether `found` is the image `wanted`, perhaps after admission has pinned it or moved it to a mirror.
pub fn is_same_image(wanted: &str, found: &str) -> bool {
    let (wanted, found) = (Image::parse(wanted), Image::parse(found));
    if wanted.base_name() != found.base_name() {
        return false;
    }
    match wanted.digest {
        Some(_) => wanted.digest == found.digest,
        // Pinning may take the tag away.
        None => wanted.tag == found.tag || found.tag.is_none(),
    }
}

/// How a person names an image: `REPOSITORY:TAG`, `REPOSITORY@DIGEST` or a digest alone.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ImageName(String);

impl ImageName {
    /// Its digest, else its tag.
    pub fn version(&self) -> &str {
        let image = Image::parse(&self.0);
        image.digest.or(image.tag).unwrap_or_default()
    }

    /// A digest decides where one is given. A tag also names the pinned form `REPOSITORY:TAG@DIGEST`.
    pub fn matches(&self, image: &str) -> bool {
        let (ours, theirs) = (Image::parse(&self.0), Image::parse(image));
        let is_same_repository = ours.repository.is_empty() || ours.repository == theirs.repository;
        match ours.digest {
            Some(_) => is_same_repository && ours.digest == theirs.digest,
            None => is_same_repository && ours.tag == theirs.tag,
        }
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<ImageName, String> {
        let is_digest = text.starts_with("sha256:") || text.starts_with("sha512:");
        let name = if is_digest { format!("@{text}") } else { text.to_owned() };
        let image = Image::parse(&name);
        let is_whole = match image.digest {
            Some(digest) => digest.split_once(':').is_some_and(|(_, hex)| !hex.is_empty()),
            None => {
                let version = image.version();
                !image.repository.is_empty() && !version.is_empty() && name.ends_with(&format!(":{version}"))
            }
        };
        if is_whole && name.len() <= MAX_REFERENCE_BYTES && name.chars().all(is_image_character) {
            return Ok(ImageName(name));
        }
        Err(format!(
            "{} does not name an image; write it with its tag (latest, if the pod gives none) or digest, like registry/web:1.4 or registry/web@sha256:...",
            quote(text)
        ))
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.trim_start_matches('@'))
    }
}

pub(super) fn is_image_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-:/@".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image_version(image: &str) -> &str {
        Image::parse(image).version()
    }

    #[test]
    fn a_registry_port_is_not_a_version() {
        assert_eq!(image_version("registry:5000/web"), "latest");
        assert_eq!(image_version("registry:5000/web:1.10"), "1.10");
        assert_eq!(image_version("web@sha256:ab"), "sha256:ab");
        assert_eq!(image_version("web:2@sha256:ab"), "2");
    }

    #[test]
    fn an_images_version_is_the_tag_or_digest_that_it_was_built_from() {
        use proptest::sample::select;

        use crate::property::{check, check_mutants, joined};
        let parts = (
            joined(&["host:5000/", "a.b/", "日/"], 3),
            select(&["", ":1.10", ":v-2"]),
            select(&["", "@sha256:ab"]),
        );
        check(200, parts, |(path, tag, digest)| {
            let expected = tag.get(1..).or(digest.get(1..)).unwrap_or("latest");
            assert_eq!(image_version(&format!("{path}web{tag}{digest}")), expected);
        });
        check_mutants(&["h:1/web:2@sha256:ab"], |image| {
            assert!(image_version(image) == "latest" || image.contains(image_version(image)));
        });
    }

    #[test]
    fn an_image_stays_the_same_when_it_is_pinned_or_mirrored() {
        for found in ["test:1", "docker.io/team/test:1@sha256:ab", "mirror:5000/test:1", "test@sha256:ab"] {
            assert!(is_same_image("team/test:1", found), "{found}");
        }
        for found in ["team/test:2", "team/test", "team/latest:1", "team/test:2@sha256:ab"] {
            assert!(!is_same_image("team/test:1", found), "{found}");
        }
        assert!(is_same_image("test", "docker.io/test:latest@sha256:ab"));
        assert!(!is_same_image("test:1@sha256:ab", "test:1@sha256:cd"));
    }

    #[test]
    fn a_name_matches_by_tag_or_digest_within_its_repository() {
        let matches = |name: &str, image: &str| name.parse::<ImageName>().unwrap().matches(image);
        for name in ["r.io/web:2", "r.io/web@sha256:ab", "r.io/web:9@sha256:ab", "sha256:ab", "@sha256:ab"] {
            assert!(matches(name, "r.io/web:2@sha256:ab"), "{name}");
        }
        for image in ["r.io/payments:2", "other.io/web:2", "web:2", "r.io/web:20", "r.io/web@sha256:ab"] {
            assert!(!matches("r.io/web:2", image), "{image}");
        }
        assert!(!matches("r.io/web:2@sha256:ab", "r.io/web:2"), "a tag may have moved");
        assert!(matches("docker.io/library/nginx:latest", "nginx"));
    }

    #[test]
    fn a_name_needs_a_tag_or_a_digest() {
        for name in ["", "web", "ccc333", "r.io:5000/web", "web:", ":2", "web@", "web@sha256:", "web :2"] {
            assert!(name.parse::<ImageName>().is_err(), "{name}");
        }
    }
}
