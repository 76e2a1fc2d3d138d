//! The ways in which a spec is written: apply, sync, rollback, and an agent's publication.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use slipway_api::pb::{self, Outcome};
use slipway_core::schema::{Labels, Problem, describe};
use slipway_core::spec::{Draft, Key, Kind, MAX_OBJECTS_PER_APPLY, Manifest, Stored, relate};
use slipway_core::text::{printable, quote};
use tonic::Code;

use super::agent_stream::origin;
use super::config::{key, not_found, owned_by_source};
use super::delete::require_unused;
use crate::App;
use crate::access::{Caller, SPEC_WRITERS};
use crate::error::{Error, Result};
use crate::store::{ResourceRow, Writer};

const MAX_PRUNE_LABELS: usize = 16;

/// The objects of the clusters that a writer has locked.
pub(super) struct Current(pub BTreeMap<Key, ResourceRow>);

impl Current {
    pub async fn load(writer: &mut Writer, clusters: impl IntoIterator<Item = &str>) -> Result<Current> {
        let mut rows = BTreeMap::new();
        for cluster in clusters {
            rows.extend(
                writer.resources(cluster).await?.into_iter().filter_map(|row| Some((row.key()?, row))),
            );
        }
        Ok(Current(rows))
    }

    pub fn specs(&self) -> Stored {
        self.0.iter().map(|(key, row)| (key.clone(), row.spec.clone())).collect()
    }

    pub fn specs_without(&self, going: &BTreeSet<Key>) -> Stored {
        let mut specs = self.specs();
        specs.retain(|key, _| !going.contains(key));
        specs
    }

    /// The applied objects that have the labels and are not among the drafts. No labels select nothing.
    fn to_prune(&self, labels: &Labels, drafts: &[Draft]) -> BTreeSet<Key> {
        if labels.is_empty() {
            return BTreeSet::new();
        }
        let kept: BTreeSet<&Key> =
            drafts.iter().filter_map(|draft| Some(&draft.manifest.as_ref()?.key)).collect();
        let labelled = self.0.iter().filter(|(_, row)| row.source.is_empty() && row.has_labels(labels));
        labelled.map(|(key, _)| key).filter(|key| !kept.contains(key)).cloned().collect()
    }
}

/// An object that was applied without them would outlast its file.
fn add_labels(resources: &mut [pb::Resource], labels: &Labels) -> Result<()> {
    for (index, resource) in resources.iter_mut().enumerate() {
        for (key, value) in labels {
            let own =
                resource.metadata.get_or_insert_default().labels.entry(key.clone()).or_insert(value.clone());
            if own != value {
                let message =
                    format!("{} is {}, and the selector says {}", quote(key), quote(own), quote(value));
                return Err(Error::field(&format!("resources[{index}].metadata.labels"), message));
            }
        }
    }
    Ok(())
}

fn read_all(resources: &[pb::Resource]) -> Result<Vec<Draft>> {
    if resources.len() > MAX_OBJECTS_PER_APPLY {
        return Err(Error::field(
            "resources",
            format!("{} objects are more than the {MAX_OBJECTS_PER_APPLY} of one call", resources.len()),
        ));
    }
    Ok(resources.iter().map(pb::Resource::draft).collect())
}

/// A problem's path as it is in the request: `resources[0].nodeGroup.minSize`.
fn locate(index: usize, resource: &pb::Resource, problem: Problem) -> Problem {
    let path = match (&resource.spec, problem.path.strip_prefix("spec")) {
        (Some(spec), Some(rest)) => {
            let kind = spec.to_json().0.as_str();
            format!("{}{}{rest}", kind[..1].to_lowercase(), &kind[1..])
        }
        _ => problem.path,
    };
    Problem::new(format!("resources[{index}].{path}"), problem.message)
}

pub async fn apply(app: Arc<App>, caller: Caller, request: pb::ApplyRequest) -> Result<pb::ApplyResponse> {
    let request =
        pb::SyncRequest { resources: request.resources, labels: Labels::new(), dry_run: request.dry_run };
    Ok(pb::ApplyResponse { results: write(&app, &caller, request).await?.results })
}

pub async fn sync(app: Arc<App>, caller: Caller, request: pb::SyncRequest) -> Result<pb::SyncResponse> {
    if !(1..=MAX_PRUNE_LABELS).contains(&request.labels.len()) {
        return Err(Error::field("labels", format!("give 1 to {MAX_PRUNE_LABELS} labels")));
    }
    write(&app, &caller, request).await
}

async fn write(app: &App, caller: &Caller, mut request: pb::SyncRequest) -> Result<pb::SyncResponse> {
    if !request.dry_run {
        caller.require(SPEC_WRITERS)?;
    }
    add_labels(&mut request.resources, &request.labels)?;
    let mut drafts = read_all(&request.resources)?;
    if drafts.is_empty() {
        return Err(Error::field("resources", "there is nothing to apply"));
    }
    let named = drafts
        .iter()
        .filter_map(|draft| draft.manifest.as_ref())
        .map(|manifest| caller.cluster(&manifest.key.cluster));
    let clusters: Vec<String> = named.collect::<Result<_>>()?;
    let clusters: BTreeSet<&str> = clusters.iter().map(String::as_str).collect();
    let mut writer = app.store.write_all(&clusters).await?;
    let current = Current::load(&mut writer, clusters).await?;
    let going = current.to_prune(&request.labels, &drafts);
    let mut staying = current.specs_without(&going);
    relate(&mut drafts, Some(&staying));

    let (mut manifests, mut problems) = (Vec::new(), Vec::new());
    for (index, (draft, resource)) in drafts.into_iter().zip(&request.resources).enumerate() {
        match draft.finish() {
            Ok(manifest) => manifests.push(manifest),
            Err(found) => problems.extend(found.into_iter().map(|problem| locate(index, resource, problem))),
        }
    }
    if !problems.is_empty() {
        return Err(Error::invalid(problems));
    }
    staying.extend(manifests.iter().map(|manifest| (manifest.key.clone(), manifest.json.clone())));
    require_unused(&going, &staying)?;

    let mut results = Vec::new();
    for manifest in &manifests {
        results.push(put(&mut writer, &current, manifest, caller.name()).await?);
    }
    let mut pruned = Vec::new();
    for key in &going {
        writer.delete(key, caller.name()).await?;
        pruned.push((&current.0[key]).into());
    }
    if !request.dry_run {
        writer.commit_traced(&caller.traceparent).await?;
    }
    Ok(pb::SyncResponse { results, pruned })
}

async fn put(
    writer: &mut Writer,
    current: &Current,
    manifest: &Manifest,
    author: &str,
) -> Result<pb::Applied> {
    let (key, stored) = (&manifest.key, current.0.get(&manifest.key));
    // Before the version is looked at, so that a call whose reply was lost can be repeated.
    if let Some(same) = stored.filter(|stored| stored.says_the_same_as(manifest)) {
        return Ok(pb::Applied {
            outcome: Outcome::Unchanged.into(),
            resource: Some(same.into()),
            previous: None,
        });
    }
    stored.map(|stored| owned_by_source(key, stored)).transpose()?;
    let conflict = match (manifest.metadata.resource_version, stored) {
        (Some(0), Some(_)) => Some("exists already".to_owned()),
        (Some(expected), Some(stored)) if expected != stored.version() => Some(format!(
            "is at version {} and not {expected}, changed by {}; get it again and redo the edit",
            stored.version(),
            stored.updated_by
        )),
        // An object that this store has never had may come from another store's `get -o yaml`.
        (Some(1..), None) => (writer.version_up_to(key, u32::MAX).await?).map(|last| {
            format!("was deleted by {}; remove resourceVersion to create it again", last.updated_by)
        }),
        _ => None,
    };
    if let Some(conflict) = conflict {
        return Err(Error::new(Code::Aborted, format!("{key} {conflict}")));
    }
    let outcome = if stored.is_some() { Outcome::Updated } else { Outcome::Created };
    let row = writer.put(manifest, outcome, "", author).await?;
    Ok(pb::Applied {
        outcome: outcome.into(),
        resource: Some((&row).into()),
        previous: stored.map(Into::into),
    })
}

pub async fn rollback(
    app: Arc<App>,
    caller: Caller,
    request: pb::RollbackRequest,
) -> Result<pb::RollbackResponse> {
    let key = key(&caller, &request.cluster, request.kind, request.name)?;
    let mut writer = app.store.write(&key.cluster).await?;
    let latest = writer.version_up_to(&key, u32::MAX).await?.ok_or_else(|| not_found(&key))?.version();
    let wanted = if request.to_version == 0 { latest - 1 } else { request.to_version };
    let refuse = |why: String| Error::new(Code::FailedPrecondition, format!("cannot roll {key} back: {why}"));
    let target = match writer.version_up_to(&key, wanted).await?.filter(|row| row.version() == wanted) {
        None if wanted == 0 => return Err(refuse("it has only one version".into())),
        None => return Err(refuse(format!("its versions are 1 to {latest}"))),
        Some(row) if row.is_deletion() => {
            return Err(refuse(format!("version {wanted} is a deletion; name another with --to")));
        }
        Some(row) => row,
    };

    let mut resource = pb::Resource { spec: None, ..(&target).into() };
    resource.metadata.get_or_insert_default().resource_version = None;
    let current = Current::load(&mut writer, [key.cluster.as_str()]).await?;
    let mut drafts = [resource.draft()];
    relate(&mut drafts, Some(&current.specs()));
    let [draft] = drafts;
    let manifest = draft.finish().map_err(|problems| {
        refuse(format!("version {wanted} is no longer valid: {}", describe(&problems)))
    })?;
    let result = put(&mut writer, &current, &manifest, caller.name()).await?;
    writer.commit_traced(&caller.traceparent).await?;
    Ok(pb::RollbackResponse { result: Some(result), restored_version: wanted })
}

pub async fn publish(
    app: Arc<App>,
    caller: Caller,
    request: pb::PublishRequest,
) -> Result<pb::PublishResponse> {
    let origin = origin(&caller, request.origin)?;
    if origin.r#type() != pb::AgentType::Autoscaler {
        return Err(Error::new(Code::PermissionDenied, "only the autoscaler publishes objects"));
    }
    let mut drafts = read_all(&request.resources)?;
    let mut writer = app.store.write(&origin.cluster).await?;
    writer.bind(&origin.cluster, &origin.cluster_uid).await?;
    let current = Current::load(&mut writer, [origin.cluster.as_str()]).await?;

    let is_applied = |key: &Key| current.0.get(key).is_some_and(|row| row.source.is_empty());
    for (draft, resource) in drafts.iter_mut().zip(&request.resources) {
        let Some(key) = draft.manifest.as_ref().map(|manifest| &manifest.key) else { continue };
        if key.kind != Kind::NodeGroup || key.cluster != origin.cluster || resource.meta().source.is_empty() {
            return Err(Error::new(
                Code::PermissionDenied,
                "an agent publishes only NodeGroups of its own cluster, each with a source",
            ));
        }
        if is_applied(key) {
            draft.problems.push(Problem::new(
                "metadata.name",
                format!("{key} was applied through the API, which wins"),
            ));
            draft.manifest = None;
        }
    }
    let mut applied = current.specs();
    applied.retain(|key, _| is_applied(key));
    relate(&mut drafts, Some(&applied));

    let (mut refusals, mut kept) = (Vec::new(), BTreeSet::new());
    for (index, (draft, resource)) in (0..).zip(drafts.into_iter().zip(&request.resources)) {
        // A refused change leaves the previous version in force.
        kept.extend(draft.manifest.as_ref().map(|manifest| manifest.key.clone()));
        let source = slipway_core::text::shorten(&printable(&resource.meta().source), 300);
        match draft.finish().map(|manifest| (current.0.get(&manifest.key), manifest)) {
            Err(problems) => refusals.push(pb::Refusal { index, reason: describe(&problems) }),
            Ok((Some(stored), manifest)) if stored.says_the_same_as(&manifest) && stored.source == source => {
            }
            Ok((stored, manifest)) => {
                let outcome = if stored.is_some() { Outcome::Updated } else { Outcome::Created };
                writer.put(&manifest, outcome, &source, caller.name()).await?;
            }
        }
    }
    for key in current.0.keys().filter(|key| !is_applied(key) && !kept.contains(key)) {
        writer.delete(key, caller.name()).await?;
    }
    writer.commit().await?;
    Ok(pb::PublishResponse { refusals })
}
