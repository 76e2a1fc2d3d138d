//! What a revision changes, against an earlier one of its workload.

use super::Revision;
use super::image::Image;

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Difference {
    pub what: &'static str,
    /// Empty for what has been added.
    pub before: String,
    /// Empty for what has been removed.
    pub after: String,
}

impl Revision {
    /// An image that takes the place of one from the same repository counts as one difference.
    pub fn differences_from(&self, earlier: &Revision) -> Vec<Difference> {
        let mut differences = Vec::new();
        let mut compare = |what, before: &str, after: &str| {
            if before != after {
                differences.push(Difference { what, before: before.to_owned(), after: after.to_owned() });
            }
        };
        compare("version", &earlier.identity.version, &self.identity.version);
        compare("app version", &earlier.app_version, &self.app_version);

        let (old, new) = (&earlier.identity.images, &self.identity.images);
        let mut gone: Vec<&String> = old.iter().filter(|image| !new.contains(image)).collect();
        for image in new.iter().filter(|image| !old.contains(image)) {
            let repository = Image::parse(image).repository;
            match gone.iter().position(|other| Image::parse(other).repository == repository) {
                Some(place) => compare("image", gone.remove(place), image),
                None => compare("image", "", image),
            }
        }
        for image in gone {
            compare("image", image, "");
        }
        compare("pod template's digest", &earlier.template, &self.template);
        differences
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gate::Identity;

    fn revision(version: &str, images: &[&str], template: &str) -> Revision {
        let images = images.iter().map(ToString::to_string).collect();
        let identity = Identity { version: version.into(), images, ..Identity::default() };
        Revision::with_template("c", identity, template, Default::default())
    }

    fn differences(old: &Revision, new: &Revision) -> Vec<String> {
        let all = new.differences_from(old).into_iter();
        all.map(|found| format!("{}: {} > {}", found.what, found.before, found.after)).collect()
    }

    #[test]
    fn images_are_paired_by_repository_whatever_their_order() {
        let old = revision("1", &["r:5000/web:1", "proxy:7", "logs:1"], "");
        let new = revision("2", &["proxy:7", "cache:1", "r:5000/web@sha256:ab"], "");
        let expected = [
            "version: 1 > 2",
            "image:  > cache:1",
            "image: r:5000/web:1 > r:5000/web@sha256:ab",
            "image: logs:1 > ",
        ];
        assert_eq!(differences(&old, &new), expected);
    }

    #[test]
    fn a_change_of_the_template_alone_is_a_difference() {
        let (old, new) = (revision("1", &["web:1"], "a"), revision("1", &["web:1"], "b"));
        assert_eq!(differences(&old, &new), ["pod template's digest: a > b"]);
    }
}
