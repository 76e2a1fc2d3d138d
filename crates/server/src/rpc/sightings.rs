//! The reports by which a revision meets the verdicts that came before it: sightings and adoptions.

use slipway_core::gate::{Grant, Revision, RevisionFilter, rivals_for_name};
use slipway_core::names;
use slipway_core::text::printable;

use super::reports::{Verdict, is_name, line};
use crate::error::Result;
use crate::store::{EarlyVerdict, Writer};

fn validate(cluster: &str, reported: &Revision) -> Verdict {
    let identity = &reported.identity;
    let checks_of_owners =
        reported.owners.values().flat_map(|owner| owner.needs.iter().chain(&owner.post_checks));
    let mut all_names = [&identity.workload, &identity.version]
        .into_iter()
        .chain(reported.runs.keys())
        .chain(reported.owners.keys())
        .chain(checks_of_owners);
    let soaks = reported.owners.values().filter_map(|owner| owner.soak.as_ref());
    let mut texts = identity.images.iter().chain(soaks.flat_map(|soak| &soak.pinned_images)).chain([
        &reported.image,
        &reported.template,
        &reported.app,
        &reported.app_version,
    ]);
    if !all_names.all(|name| is_name(name))
        || !texts.all(|text| *text == printable(text))
        || names::namespace(&identity.namespace).is_err()
    {
        return Err("a name in it is empty, too long or not printable".into());
    }
    if reported.id != identity.id_with_template(cluster, &reported.template) {
        return Err("its id is not the one that this server derives".into());
    }
    Ok(())
}

pub(super) async fn seen(writer: &mut Writer, cluster: &str, reported: Revision) -> Result<Verdict> {
    if let Err(why) = validate(cluster, &reported) {
        return Ok(Err(why));
    }
    let stored = writer.revision(cluster, &reported.id).await?;
    let mut revision = stored.clone().unwrap_or_else(|| Revision {
        traceparent: line(&reported.traceparent, 200),
        ..Revision::with_template(cluster, reported.identity.clone(), &reported.template, writer.now)
    });
    let new_checks: Vec<&String> =
        reported.runs.keys().filter(|check| !revision.runs.contains_key(*check)).collect();
    if stored.is_none() {
        take_verdicts_by_name(writer, cluster, &mut revision, &reported).await?;
    }
    take_verdicts_by_image(writer, cluster, &mut revision, &new_checks).await?;
    revision.observe(&reported);
    for check in new_checks {
        writer.join_round(cluster, &mut revision, check).await?;
    }
    writer.save(cluster, stored.as_ref(), &revision).await.map(Ok)
}

pub(super) async fn grant(writer: &mut Writer, cluster: &str, grant: Grant) -> Result<Verdict> {
    if !grant.release.checks.iter().chain([&grant.owner]).all(|name| is_name(name)) {
        return Ok(Err("a name in it is empty, too long or not printable".into()));
    }
    let Some(stored) = writer.revision(cluster, &printable(&grant.revision_id)).await? else {
        return Ok(Err("there is no such revision".into()));
    };
    let mut revision = stored.clone();
    // An adoption must not pass over a rejection that is still waiting for its image.
    let new_checks: Vec<&String> =
        grant.release.checks.iter().filter(|check| !stored.runs.contains_key(*check)).collect();
    take_verdicts_by_image(writer, cluster, &mut revision, &new_checks).await?;
    let verdict = revision.grant(&grant, writer.now);
    writer.save(cluster, Some(&stored), &revision).await?;
    Ok(verdict)
}

async fn meant_for(writer: &mut Writer, cluster: &str, revision: &Revision) -> Result<Vec<EarlyVerdict>> {
    let identity = &revision.identity;
    let mut verdicts = writer.early_verdicts(cluster, &identity.namespace, &identity.workload).await?;
    verdicts.retain(|verdict| verdict.name.matches(identity));
    Ok(verdicts)
}

/// Of several verdicts on one check the last counts, but a pass never replaces a rejection.
async fn take(
    writer: &mut Writer,
    cluster: &str,
    revision: &mut Revision,
    verdict: EarlyVerdict,
) -> Result<()> {
    let EarlyVerdict { name, run } = verdict;
    writer.delete_early_verdict(cluster, &name, &run.check).await?;
    if !revision.runs.get(&run.check).is_some_and(|known| known.is_rejected()) {
        revision.runs.insert(run.check.clone(), run);
    }
    Ok(())
}

/// The first revision of a version takes these, unless it turns out that other programs share its name.
async fn take_verdicts_by_name(
    writer: &mut Writer,
    cluster: &str,
    revision: &mut Revision,
    reported: &Revision,
) -> Result<()> {
    let mut verdicts = meant_for(writer, cluster, revision).await?;
    verdicts.retain(|verdict| verdict.name.image.is_none());
    if verdicts.is_empty() {
        return Ok(());
    }
    let any_version =
        RevisionFilter::new(&revision.identity.namespace, &revision.identity.workload, "", None);
    let mut namesakes = writer.revisions_named(cluster, &any_version).await?;
    namesakes.push(Revision { created_at: writer.now, ..reported.clone() });
    let is_ambiguous = !rivals_for_name(&namesakes).is_empty();
    for verdict in verdicts {
        if !is_ambiguous || !verdict.run.state.clears() {
            take(writer, cluster, revision, verdict).await?;
        }
    }
    Ok(())
}

/// The first revision with the image that calls for the check takes these.
async fn take_verdicts_by_image(
    writer: &mut Writer,
    cluster: &str,
    revision: &mut Revision,
    new_checks: &[&String],
) -> Result<()> {
    if new_checks.is_empty() {
        return Ok(());
    }
    for verdict in meant_for(writer, cluster, revision).await? {
        if verdict.name.image.is_some() && new_checks.contains(&&verdict.run.check) {
            take(writer, cluster, revision, verdict).await?;
        }
    }
    Ok(())
}
