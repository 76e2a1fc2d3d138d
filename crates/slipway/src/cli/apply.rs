//! The commands that change specs, or say how they would or did.

use serde_json::{Value as Json, json};
use slipway_api::convert::kind_number;
use slipway_api::json::word;
use slipway_api::pb::{self, Outcome};
use slipway_core::schema::Problem;
use slipway_core::spec::{DEFAULT_CLUSTER, relate};
use slipway_core::text::{count, list};
use tonic_types::StatusExt;

use super::files::Input;
use super::output::{clock, manifest, note, print_list, say, yaml};
use super::table::{Overflow, print_table};
use super::{Session, all_pages};
use crate::args::{Format, Object};
use crate::failure::{Exit, Failure, Result};

pub(super) fn title(resource: &pb::Resource) -> String {
    format!("{}/{}", word("Kind", resource.kind).to_lowercase(), resource.meta().name)
}

pub fn validate(input: Input) -> Result {
    input.check()?;
    say(format!("{} valid", count(input.drafts.len(), "object")))
}

/// Adds the problems that the input has beside the stored objects, so that one attempt shows them all.
async fn relate_to_store(session: &Session, input: &mut Input) -> Result {
    let clusters: std::collections::BTreeSet<_> =
        input.drafts.iter().filter_map(|draft| Some(draft.manifest.as_ref()?.key.cluster.clone())).collect();
    let mut stored = slipway_core::spec::Stored::new();
    for cluster in clusters {
        for resource in super::get::resources(session, &cluster, None, &[]).await? {
            let pb::Metadata { labels, source, .. } = resource.meta();
            let is_selected = input.prune_labels.iter().all(|(key, value)| labels.get(key) == Some(value));
            // It will be replaced or pruned.
            if is_selected && source.is_empty() && !input.prune_labels.is_empty() {
                continue;
            }
            let key = slipway_api::convert::kind(resource.kind).map(|kind| slipway_core::spec::Key {
                cluster: cluster.clone(),
                kind,
                name: resource.meta().name.clone(),
            });
            stored.extend(key.map(|key| (key, resource.json())));
        }
    }
    relate(&mut input.drafts, Some(&stored));
    Ok(())
}

async fn send(session: &Session, mut input: Input, dry_run: bool) -> Result<pb::SyncResponse> {
    if input.drafts.is_empty() {
        return input.check().map(|()| pb::SyncResponse::default());
    }
    if input.check().is_err() {
        tokio::time::timeout(std::time::Duration::from_secs(2), relate_to_store(session, &mut input))
            .await
            .ok();
        input.check()?;
    }
    let resources =
        input.drafts.iter().filter_map(|draft| draft.manifest.as_ref()).map(pb::Resource::from).collect();
    let reply = if input.prune_labels.is_empty() {
        let reply = session.client.config().apply(pb::ApplyRequest { resources, dry_run }).await;
        reply.map(|reply| {
            reply.map(|applied| pb::SyncResponse { results: applied.results, pruned: Vec::new() })
        })
    } else {
        session
            .client
            .config()
            .sync(pb::SyncRequest { resources, labels: input.prune_labels.clone(), dry_run })
            .await
    };
    if let Some(details) = reply.as_ref().err().and_then(StatusExt::get_details_bad_request) {
        for violation in details.field_violations {
            let place = violation.field.strip_prefix("resources[").and_then(|rest| rest.split_once("]."));
            if let Some((draft, path)) = place
                .and_then(|(index, path)| Some((input.drafts.get_mut(index.parse::<usize>().ok()?)?, path)))
            {
                draft.problems.push(Problem::new(path, violation.description));
            }
        }
        // An error's details are cut at a few KiB.
        relate_to_store(session, &mut input).await.ok();
        input.check()?;
    }
    session.reply(reply)
}

pub async fn apply(session: &Session, input: Input, dry_run: bool) -> Result {
    let pb::SyncResponse { results, pruned } = send(session, input, dry_run).await?;
    let suffix = if dry_run { " (dry run)" } else { "" };
    let mut clusters = std::collections::BTreeSet::new();
    for result in &results {
        let outcome = word("Outcome", result.outcome).to_lowercase();
        let Some(resource) = &result.resource else { continue };
        let (title, source) = (title(resource), &resource.meta().source);
        say(format!("{title} {outcome}{suffix}"))?;
        if !source.is_empty() {
            note(format!("warning: {title} is still owned by {source}, and goes when that drops it"));
        }
        clusters.insert(resource.meta().cluster.as_str());
    }
    for resource in pruned {
        say(format!("{} pruned{suffix}", title(&resource)))?;
    }
    // The objects are stored, so a failure from here on is no failure of the command.
    let known = super::get::clusters(session).await;
    for name in clusters {
        note(format!("{} the cluster {name}", if dry_run { "checked against" } else { "applied to" }));
        let is_served = |all: &Vec<pb::Cluster>| {
            all.iter().any(|cluster| cluster.name == name && !cluster.uid.is_empty())
        };
        if known.as_ref().is_ok_and(|all| !is_served(all)) {
            note(format!(
                "warning: no agent has ever served the cluster {name}, so nothing acts on these yet; check --cluster"
            ));
        }
    }
    if !dry_run {
        for result in &results {
            offer_retry(session, result).await;
        }
    }
    Ok(())
}

/// A run that has failed stays so when its Check is mended.
async fn offer_retry(session: &Session, result: &pb::Applied) {
    let Some(check) = result.resource.as_ref().filter(|resource| resource.kind() == pb::Kind::Check) else {
        return;
    };
    let pb::Metadata { name, cluster, .. } = check.meta();
    if result.outcome() == Outcome::Updated
        && let Ok(failed @ 1..) = super::verdicts::failed_runs(session, cluster, name, "").await
    {
        let flag = if cluster == DEFAULT_CLUSTER { String::new() } else { format!(" --cluster {cluster}") };
        let revisions = count(failed, "revision");
        note(format!(
            "note: {name} has failed for {revisions}; `slipway retry {name} --all{flag}` runs it again"
        ));
    }
}

pub async fn diff(session: &Session, input: Input) -> Result {
    let pb::SyncResponse { results: mut changed, pruned } = send(session, input, true).await?;
    changed.retain(|result| result.outcome() != Outcome::Unchanged);
    for resource in pruned {
        changed.push(pb::Applied {
            outcome: Outcome::Deleted.into(),
            resource: None,
            previous: Some(resource),
        });
    }
    for pb::Applied { resource, previous, .. } in &changed {
        let text = |resource: &Option<pb::Resource>| {
            resource.as_ref().map_or(Ok(String::new()), |resource| yaml(&resource.authored()))
        };
        let (before, after, name) = (
            text(previous)?,
            text(resource)?,
            resource.as_ref().or(previous.as_ref()).map(title).unwrap_or_default(),
        );
        let patch = similar::TextDiff::from_lines(&before, &after)
            .unified_diff()
            .header(&format!("stored/{name}"), &format!("new/{name}"))
            .to_string();
        patch.lines().try_for_each(say)?;
    }
    if changed.is_empty() { Ok(()) } else { Err(Failure::silent(Exit::No)) }
}

/// The files go through a dry run first, so that a plan is made only for what could be applied.
pub async fn plan(session: &Session, input: Option<Input>, format: Format) -> Result {
    let applied = match input {
        Some(input) => send(session, input, true).await?.results,
        None => Vec::new(),
    };
    let resources: Vec<_> = applied
        .into_iter()
        .filter_map(|result| Some(pb::Resource { spec: None, ..result.resource? }))
        .collect();
    if let Some(other) = resources.iter().find(|resource| resource.meta().cluster != session.cluster) {
        return Err(Failure::new(
            Exit::Invalid,
            format!("{} is for the cluster {}; give that as --cluster", title(other), other.meta().cluster),
        ));
    }
    let answer = super::explain::ask(
        session,
        pb::AgentType::Autoscaler,
        pb::question::Question::Plan(pb::Plan { resources, consolidate: false }),
    )
    .await?;
    match format {
        Format::Yaml | Format::Json => {
            super::output::print_value(&slipway_api::json::to_full_json(&answer), format)
        }
        _ => super::explain::print_answers(&[answer], format),
    }
}

/// Each field that differs, as `path: old → new`.
fn changes(path: &str, before: &Json, after: &Json, found: &mut Vec<String>) {
    if before.is_object() || after.is_object() {
        let keys: std::collections::BTreeSet<_> = [before, after]
            .into_iter()
            .filter_map(Json::as_object)
            .flat_map(|fields| fields.keys())
            .collect();
        keys.into_iter().for_each(|key| {
            changes(&slipway_core::document::key_path(path, key), &before[key], &after[key], found)
        });
    } else if before != after {
        let show = |value: &Json| {
            slipway_core::text::shorten(
                &if value.is_null() {
                    "unset".into()
                } else {
                    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
                },
                60,
            )
        };
        found.push(format!("{}: {} → {}", path.trim_start_matches("spec."), show(before), show(after)));
    }
}

pub async fn history(session: &Session, Object { kind, name }: Object, format: Format) -> Result {
    let page = async |page_token| {
        let request = pb::HistoryRequest {
            cluster: session.cluster.clone(),
            kind: kind_number(kind.into()),
            name: name.clone(),
            page_size: 0,
            page_token,
        };
        session
            .reply(session.client.config().history(request).await)
            .map(|page| (page.entries, page.next_page_token))
    };
    let entries: Vec<_> = all_pages(0, page)
        .await?
        .into_iter()
        .rev()
        .map(|entry| (entry.outcome(), entry.resource.unwrap_or_default()))
        .collect();
    let outcome = |outcome: &Outcome| word("Outcome", (*outcome).into());
    if matches!(format, Format::Yaml | Format::Json) {
        return print_list(
            &entries
                .iter()
                .map(|(how, resource)| json!({"outcome": outcome(how), "object": manifest(resource)}))
                .collect::<Vec<_>>(),
            format,
        );
    }
    let row = |(index, (how, resource)): (usize, &(Outcome, pb::Resource))| {
        let mut found = Vec::new();
        if let Some((_, earlier)) =
            index.checked_sub(1).and_then(|earlier| entries.get(earlier)).filter(|_| *how == Outcome::Updated)
        {
            changes("", &earlier.authored(), &resource.authored(), &mut found);
        }
        let meta = resource.meta();
        let what = if found.is_empty() {
            outcome(how).to_lowercase()
        } else {
            list(&found, if format == Format::Wide { usize::MAX } else { 3 })
        };
        vec![meta.resource_version().to_string(), clock(meta.updated_at), meta.updated_by.clone(), what]
    };
    print_table(
        &["VERSION", "TIME", "AUTHOR", "CHANGE"],
        &entries.iter().enumerate().map(row).collect::<Vec<_>>(),
        Overflow::Wrap.unless_wide(format),
    )
}

pub async fn rollback(session: &Session, Object { kind, name }: Object, to: Option<u32>) -> Result {
    let request = pb::RollbackRequest {
        cluster: session.cluster.clone(),
        kind: kind_number(kind.into()),
        name,
        to_version: to.unwrap_or(0),
    };
    let pb::RollbackResponse { result, restored_version } =
        session.reply(session.client.config().rollback(request).await)?;
    let result = result.unwrap_or_default();
    let resource = result.resource.clone().unwrap_or_default();
    offer_retry(session, &result).await;
    say(match result.outcome() {
        Outcome::Unchanged => format!("{} is as in version {restored_version} already", title(&resource)),
        _ => format!(
            "{} rolled back to version {restored_version}, as version {}",
            title(&resource),
            resource.meta().resource_version()
        ),
    })
}
