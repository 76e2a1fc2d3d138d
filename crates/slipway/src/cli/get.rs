//! `slipway get`.

use std::collections::BTreeMap;
use std::time::Duration;

use slipway_api::convert::{kind_number, timestamp};
use slipway_api::json::number;
use slipway_api::mirror::Watch;
use slipway_api::pb;
use slipway_core::spec::Kind;
use slipway_core::time::Timestamp;

use super::output::{has_reader, note, print_item, print_list, print_value, say};
use super::rows::{self, Columns, Item};
use super::table::{Overflow, print_table, table};
use super::{Session, all_pages, explain};
use crate::args::{Format, Get, Listed};
use crate::failure::{Exit, Failure, Result};

/// Nodes, approvals, decisions and agents are not on the change stream.
const POLL: Duration = Duration::from_secs(1);

fn kind(what: Listed) -> Option<Kind> {
    match what {
        Listed::Nodegroups => Some(Kind::NodeGroup),
        Listed::Autoscalers => Some(Kind::Autoscaler),
        Listed::Checks => Some(Kind::Check),
        Listed::Gates => Some(Kind::Gate),
        Listed::Canaries => Some(Kind::Canary),
        Listed::Notifiers => Some(Kind::Notifier),
        _ => None,
    }
}

pub async fn resources(
    session: &Session,
    cluster: &str,
    kind: Option<Kind>,
    labels: &[(String, String)],
) -> Result<Vec<pb::Resource>> {
    let page = async |page_token| {
        let request = pb::ListRequest {
            cluster: cluster.to_owned(),
            kind: kind.map_or(0, kind_number),
            labels: labels.iter().cloned().collect(),
            page_size: 500,
            page_token,
        };
        session
            .reply(session.client.config().list(request).await)
            .map(|page| (page.resources, page.next_page_token))
    };
    all_pages(0, page).await
}

pub async fn agents(session: &Session, agent_type: i32) -> Result<Vec<pb::Agent>> {
    let page = async |page_token| {
        let request = pb::ListAgentsRequest {
            cluster: session.cluster.clone(),
            r#type: agent_type,
            page_size: 0,
            page_token,
        };
        session
            .reply(session.client.fleet().list_agents(request).await)
            .map(|page| (page.agents, page.next_page_token))
    };
    all_pages(0, page).await
}

pub async fn clusters(session: &Session) -> Result<Vec<pb::Cluster>> {
    let page = async |page_token| {
        let page =
            session.client.fleet().list_clusters(pb::ListClustersRequest { page_size: 0, page_token }).await;
        session.reply(page).map(|page| (page.clusters, page.next_page_token))
    };
    all_pages(0, page).await
}

pub async fn approvals(session: &Session, filter: pb::ListApprovalsRequest) -> Result<Vec<pb::Approval>> {
    let request = pb::ListApprovalsRequest { cluster: session.cluster.clone(), ..filter };
    Ok(session.reply(session.client.runs().list_approvals(request).await)?.approvals)
}

/// Oldest first, so that the latest is nearest the prompt.
async fn fetch(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let (cluster, text) = (&session.cluster, |value: &Option<String>| value.clone().unwrap_or_default());
    Ok(match get.what {
        Listed::Runs => {
            let page = async |page_token| {
                let request = pb::ListRevisionsRequest {
                    cluster: cluster.clone(),
                    namespace: text(&get.namespace),
                    workload: text(&get.workload),
                    version: text(&get.version),
                    revision_id: text(&get.revision),
                    check: text(&get.name),
                    state: get.state.map_or(0, |state| number("RunState", state.as_str())),
                    page_size: 0,
                    page_token,
                };
                session
                    .reply(session.client.runs().list_revisions(request).await)
                    .map(|page| (page.revisions, page.next_page_token))
            };
            all_pages(get.limit, page).await?.iter().rev().flat_map(rows::runs).collect()
        }
        Listed::Decisions => {
            let since = timestamp(get.since.and_then(|since| Timestamp::now().checked_sub(since).ok()));
            let page = async |page_token| {
                let request = pb::ListDecisionsRequest {
                    cluster: cluster.clone(),
                    subject: text(&get.name),
                    action: text(&get.action),
                    since,
                    page_token,
                    ..Default::default()
                };
                session
                    .reply(session.client.fleet().list_decisions(request).await)
                    .map(|page| (page.decisions, page.next_page_token))
            };
            all_pages(get.limit, page).await?.iter().rev().map(rows::decision).collect()
        }
        Listed::Agents => match (&get.name, number("AgentType", &text(&get.name))) {
            (Some(_), 0) => {
                return Err(Failure::new(
                    Exit::Invalid,
                    "an agent's type is scheduler, autoscaler or canary",
                ));
            }
            (_, agent_type) => agents(session, agent_type).await?.iter().map(rows::agent).collect(),
        },
        Listed::Approvals => {
            let is_wanted = |approval: &&pb::Approval| {
                let filters = [
                    (&get.workload, &approval.workload),
                    (&get.version, &approval.version),
                    (&get.revision, &approval.revision_id),
                ];
                filters.iter().all(|(wanted, found)| wanted.as_ref().is_none_or(|wanted| wanted == *found))
            };
            let filter = pb::ListApprovalsRequest {
                namespace: text(&get.namespace),
                check: text(&get.name),
                all_clusters: !session.is_cluster_given,
                ..Default::default()
            };
            let found = approvals(session, filter).await?;
            found.iter().rev().filter(is_wanted).map(rows::approval).collect()
        }
        Listed::Nodes => {
            let question = pb::question::Question::ListNodes(pb::ListNodes {});
            let nodes = explain::ask(session, pb::AgentType::Autoscaler, question).await?.nodes;
            let is_wanted = |node: &&pb::NodeSummary| {
                let names = [node.name.as_str(), &node.instance, &node.group, rows::short_name(&node.name)];
                get.name.as_ref().is_none_or(|name| names.contains(&name.as_str()))
            };
            let found: Vec<_> = nodes.iter().filter(is_wanted).collect();
            if let Some(name) = get.name.as_ref().filter(|_| found.is_empty() && !get.watch) {
                let groups = resources(session, cluster, Some(Kind::NodeGroup), &[]).await?;
                if groups.iter().all(|group| group.meta().name != *name) {
                    return Err(Failure::new(
                        Exit::NotFound,
                        format!("there is no node or NodeGroup {name}"),
                    ));
                }
            }
            found.into_iter().map(|node| rows::node(node, get.output.format)).collect()
        }
        Listed::Clusters => clusters(session)
            .await?
            .iter()
            .filter(|found| get.name.as_ref().is_none_or(|name| *name == found.name))
            .map(rows::cluster)
            .collect(),
        what => {
            let found = resources(session, cluster, kind(what), &get.selector).await?;
            found
                .iter()
                .filter(|resource| get.name.as_ref().is_none_or(|name| *name == resource.meta().name))
                .map(|resource| rows::resource(resource, what == Listed::All))
                .collect()
        }
    })
}

fn overflow(get: &Get) -> Overflow {
    Overflow::Cut(rows::prose_columns(get.what)).unless_wide(get.output.format)
}

pub async fn get(session: &Session, get: &Get) -> Result {
    let format = get.output.format;
    let Columns { all, narrow } = rows::columns(get.what);
    let header = if format == Format::Wide { all } else { &all[..narrow] };
    let is_object = kind(get.what).is_some() || get.what == Listed::All;
    let run_filters = [&get.namespace, &get.workload, &get.version, &get.revision]
        .into_iter()
        .flatten()
        .cloned()
        .collect::<Vec<_>>();
    if (!get.selector.is_empty() && !is_object)
        || (get.state.is_some() && get.what != Listed::Runs)
        || ((get.action.is_some() || get.since.is_some()) && get.what != Listed::Decisions)
    {
        return Err(Failure::new(
            Exit::Invalid,
            "--selector is for objects, --state for runs, and --action and --since for decisions",
        ));
    }
    if get.watch {
        return watch(session, get, header).await;
    }
    let items = fetch(session, get).await?;
    match (kind(get.what).zip(get.name.as_ref()), items.as_slice(), format) {
        (Some((kind, name)), [], _) => Err(Failure::new(
            Exit::NotFound,
            format!("there is no {kind} {name} in the cluster {}", session.cluster),
        )),
        (Some(_), [item], Format::Yaml | Format::Json) => print_value(&item.value, format),
        (.., Format::Yaml | Format::Json) => {
            print_list(&items.into_iter().map(|item| item.value).collect::<Vec<_>>(), format)
        }
        (_, [], _) if get.what == Listed::Approvals && !session.is_cluster_given => {
            note("nothing found in any cluster");
            Ok(())
        }
        (_, [], _) => {
            let filters = if get.what == Listed::Runs && !run_filters.is_empty() {
                format!(" for {}", run_filters.join(" "))
            } else {
                String::new()
            };
            note(format!("nothing found in the cluster {}{filters}", session.cluster));
            Ok(())
        }
        _ => {
            print_table(header, &items.into_iter().map(|item| item.cells).collect::<Vec<_>>(), overflow(get))
        }
    }
}

/// Prints what there is, and then each item that changes or goes.
async fn watch(session: &Session, get: &Get, header: &[&str]) -> Result {
    let format = get.output.format;
    let is_streamed = !matches!(
        get.what,
        Listed::Nodes | Listed::Approvals | Listed::Decisions | Listed::Agents | Listed::Clusters
    );
    let mut stream = Watch::new(session.client.clone(), &session.cluster, get.what == Listed::Runs);
    let mut known: Option<BTreeMap<String, Item>> = None;
    loop {
        if is_streamed {
            stream.next().await.map_err(|status| Failure::of(&session.client, &status))?;
        }
        let items = loop {
            match fetch(session, get).await {
                Err(failure) if failure.exit == Exit::Unreachable && known.is_some() => {
                    tokio::time::sleep(POLL).await
                }
                fetched => break fetched?,
            }
        };
        let is_first = known.is_none();
        let mut before = known
            .replace(items.iter().map(|item| (item.key.clone(), item.clone())).collect())
            .unwrap_or_default();
        let mut shown: Vec<_> = items
            .into_iter()
            .map(|item| (before.remove(&item.key).is_none_or(|old| old.version != item.version), item))
            .collect();
        // Runs and decisions drop off the end of the list, which is no deletion.
        shown.extend(
            before
                .into_values()
                .filter(|_| !matches!(get.what, Listed::Runs | Listed::Decisions))
                .map(|item| (true, item.deleted(header.len()))),
        );
        if matches!(format, Format::Yaml | Format::Json) {
            shown
                .iter()
                .filter(|(has_changed, _)| *has_changed)
                .try_for_each(|(_, item)| print_item(&item.value, format))?;
        } else {
            // Laid out with the unchanged rows, so that the columns stay where they were.
            let lines = table(
                header,
                &shown.iter().map(|(_, item)| item.cells.clone()).collect::<Vec<_>>(),
                overflow(get),
            );
            let wanted = [is_first].into_iter().chain(shown.iter().map(|(has_changed, _)| *has_changed));
            lines.iter().zip(wanted).filter(|(_, wanted)| *wanted).try_for_each(|(line, _)| say(line))?;
        }
        if !has_reader() {
            return Ok(());
        }
        if !is_streamed {
            tokio::time::sleep(POLL).await;
        }
    }
}
