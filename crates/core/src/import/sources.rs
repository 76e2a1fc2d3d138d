//! The ways of listing groups that the autoscaler also reads live: a ConfigMap and two flags.

use serde_json::{Value as Json, json};

use crate::cloud::TagFilter;
use crate::names::{not_blank, slug};
use crate::schema::{Reader, describe, record};
use crate::text::quote;

record! {
    pub struct ListedGroup {
        name: String => not_blank,
        min_size: u32,
        max_size: u32,
    }
    checked by check_bounds
}

fn check_bounds(group: &ListedGroup, at: &mut Reader) {
    if at.sound(&["minSize", "maxSize"]) && group.min_size > group.max_size {
        at.problem_at("minSize", format!("{} is above maxSize ({})", group.min_size, group.max_size));
    }
}

impl ListedGroup {
    /// The NodeGroup's name. An Auto Scaling group's own may hold any character.
    pub fn name(&self) -> String {
        slug(&self.name)
    }

    pub fn spec(&self) -> Json {
        json!({"autoScalingGroup": self.name, "minSize": self.min_size, "maxSize": self.max_size})
    }
}

record! {
    pub struct Settings {
        node_groups: Option<Vec<ListedGroup>>,
    }
}

/// Reads the `settings` of a node-groups ConfigMap, whole or not at all.
pub fn read_settings(text: &str) -> Result<Vec<ListedGroup>, String> {
    let documents =
        crate::document::parse(text.as_bytes()).map_err(|error| format!("line {}: {error}", error.line))?;
    let only_document = if documents.len() == 1 { documents.first() } else { None };
    let settings: Settings = Reader::read(only_document).map_err(|problems| describe(&problems))?;
    let groups = settings.node_groups.ok_or("expected one document with a nodeGroups list")?;
    let mut seen = std::collections::BTreeSet::new();
    match groups.iter().find(|group| !seen.insert(&group.name)) {
        Some(repeated) => Err(format!("{} is listed more than once", quote(&repeated.name))),
        None => Ok(groups),
    }
}

/// `MIN:MAX:NAME`. The name may hold colons.
pub fn parse_nodes_flag(text: &str) -> Result<ListedGroup, String> {
    let [min, max, name] = text.splitn(3, ':').collect::<Vec<_>>()[..] else {
        return Err(format!("{} is not MIN:MAX:NAME", quote(text)));
    };
    Reader::read(Some(&(&json!({"name": name, "minSize": min, "maxSize": max})).into()))
        .map_err(|problems| describe(&problems))
}

/// `asg:tag=KEY,KEY=VALUE`.
pub fn parse_discovery(text: &str) -> Result<TagFilter, String> {
    let tag = |item: &str| {
        let (key, value) = item.split_once('=').unwrap_or((item, ""));
        (!key.is_empty()).then(|| (key.to_owned(), Some(value.to_owned()).filter(|value| !value.is_empty())))
    };
    let tags = text.strip_prefix("asg:tag=").and_then(|list| list.split(',').map(tag).collect());
    tags.ok_or_else(|| format!("{} is not asg:tag=KEY,KEY=VALUE", quote(text)))
}
