//! The history of a cluster's specs, each change as a diff.

use std::time::Duration;

use askama::Template;
use axum::extract::Query;
use serde::Deserialize;
use similar::{ChangeTag, TextDiff};
use slipway_api::json::{number, word};
use slipway_api::pb::{self, Outcome, config_service_server::ConfigService};
use slipway_core::spec::Kind;
use slipway_core::text::{printable, quote};
use tonic::Status;

use super::failure::{Result, render};
use super::frame::{Frame, Section};
use super::links;
use super::session::Visitor;
use super::wording::{Ago, Badge, Tone};

const PAGE_SIZE: u32 = 20;
const CONTEXT_LINES: usize = 3;
const MAX_LINES: usize = 200;
/// After this a diff is still right, but no longer the shortest.
const DIFF_LIMIT: Duration = Duration::from_millis(20);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    cluster: String,
    kind: String,
    name: String,
    page: String,
}

#[derive(Template)]
#[template(path = "changes.html")]
struct ChangesPage {
    frame: Frame,
    filter: Filter,
    changes: Vec<Change>,
    next_page: Option<String>,
}

struct Change {
    kind: String,
    meta: pb::Metadata,
    badge: Badge,
    at: Ago,
    lines: Vec<Line>,
    more_lines: usize,
}

struct Line {
    /// The CSS class.
    class: &'static str,
    text: String,
}

pub async fn page(visitor: Visitor, Query(filter): Query<Filter>) -> Result {
    let mut frame = Frame::new(&visitor, Section::Decisions, &filter.cluster).await?;
    frame.title = "Spec history".to_owned();
    let (kind, name) = (number("Kind", &filter.kind), filter.name.trim());
    if kind == 0 && !filter.kind.is_empty() {
        return Err(
            Status::invalid_argument(format!("kind: there is no kind {}", quote(&filter.kind))).into()
        );
    }
    let request = visitor.request(pb::ListChangesRequest {
        cluster: frame.cluster.clone(),
        kind,
        name: name.to_owned(),
        page_size: PAGE_SIZE,
        page_token: filter.page.clone(),
    });
    let listed = visitor.services().list_changes(request).await?.into_inner();
    let values = [("cluster", &*frame.cluster), ("kind", &filter.kind), ("name", name)];
    let next_page = links::next_page("/changes", &values, &listed.next_page_token);
    let changes = listed.changes.into_iter().map(change).collect();
    Ok(render(&ChangesPage { frame, filter, changes, next_page }))
}

fn change(applied: pb::Applied) -> Change {
    let outcome = applied.outcome();
    let resource = applied.resource.unwrap_or_default();
    let (mut lines, tone) = match outcome {
        Outcome::Deleted => (diff(&yaml(&resource), ""), Tone::Bad),
        Outcome::Created => (diff("", &yaml(&resource)), Tone::Good),
        Outcome::Updated | Outcome::Unchanged | Outcome::Unspecified => {
            (diff(&applied.previous.as_ref().map(yaml).unwrap_or_default(), &yaml(&resource)), Tone::Plain)
        }
    };
    let more_lines = lines.len().saturating_sub(MAX_LINES);
    lines.truncate(MAX_LINES);
    Change {
        kind: word("Kind", resource.kind),
        badge: Badge::new(word("Outcome", outcome.into()), tone),
        at: Ago::new(resource.meta().updated_at),
        meta: resource.meta().clone(),
        lines,
        more_lines,
    }
}

/// Without what the change's heading says already.
fn yaml(resource: &pb::Resource) -> String {
    let mut object = resource.authored();
    let mut shown = serde_json::Map::new();
    for key in ["labels", "annotations"] {
        if let Some(value) = object["metadata"].get_mut(key) {
            shown.insert(key.to_owned(), value.take());
        }
    }
    shown.insert("spec".to_owned(), object["spec"].take());
    serde_saphyr::to_string(&shown).unwrap_or_else(|error| format!("cannot be shown: {error}"))
}

fn diff(before: &str, after: &str) -> Vec<Line> {
    let diff = TextDiff::configure().timeout(DIFF_LIMIT).diff_lines(before, after);
    let mut lines = Vec::new();
    for hunk in diff.unified_diff().context_radius(CONTEXT_LINES).iter_hunks() {
        if !lines.is_empty() {
            lines.push(Line { class: "same", text: "  …".to_owned() });
        }
        for change in hunk.iter_changes() {
            let class = match change.tag() {
                ChangeTag::Equal => "same",
                ChangeTag::Delete => "removed",
                ChangeTag::Insert => "added",
            };
            lines.push(Line {
                class,
                text: format!("{} {}", change.tag(), printable(change.value().trim_end())),
            });
        }
    }
    lines
}
