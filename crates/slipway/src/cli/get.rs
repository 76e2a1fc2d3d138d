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

/// Nodes, approvals, decisions, agents and clusters are not on the change stream.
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
    match get.what {
        Listed::Runs => fetch_runs(session, get).await,
        Listed::Decisions => fetch_decisions(session, get).await,
        Listed::Agents => fetch_agents(session, get).await,
        Listed::Approvals => fetch_approvals(session, get).await,
        Listed::Nodes => fetch_nodes(session, get).await,
        Listed::Clusters => fetch_clusters(session, get).await,
        Listed::Nodegroups
        | Listed::Autoscalers
        | Listed::Checks
        | Listed::Gates
        | Listed::Canaries
        | Listed::Notifiers
        | Listed::All => fetch_objects(session, get).await,
    }
}

/// In a request, an empty filter matches everything.
fn or_empty(filter: &Option<String>) -> String {
    filter.clone().unwrap_or_default()
}

async fn fetch_runs(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let page = async |page_token| {
        let request = pb::ListRevisionsRequest {
            cluster: session.cluster.clone(),
            namespace: or_empty(&get.namespace),
            workload: or_empty(&get.workload),
            version: or_empty(&get.version),
            revision_id: or_empty(&get.revision),
            check: or_empty(&get.name),
            state: get.state.map_or(0, |state| number("RunState", state.as_str())),
            page_size: 0,
            page_token,
        };
        session
            .reply(session.client.runs().list_revisions(request).await)
            .map(|page| (page.revisions, page.next_page_token))
    };
    Ok(all_pages(get.limit, page).await?.iter().rev().flat_map(rows::runs).collect())
}

async fn fetch_decisions(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let since = timestamp(get.since.and_then(|since| Timestamp::now().checked_sub(since).ok()));
    let page = async |page_token| {
        let request = pb::ListDecisionsRequest {
            cluster: session.cluster.clone(),
            subject: or_empty(&get.name),
            action: or_empty(&get.action),
            since,
            page_token,
            ..Default::default()
        };
        session
            .reply(session.client.fleet().list_decisions(request).await)
            .map(|page| (page.decisions, page.next_page_token))
    };
    Ok(all_pages(get.limit, page).await?.iter().rev().map(rows::decision).collect())
}

async fn fetch_agents(session: &Session, get: &Get) -> Result<Vec<Item>> {
    // An unknown word gives 0, which in the request would mean every type.
    let agent_type = number("AgentType", &or_empty(&get.name));
    if get.name.is_some() && agent_type == 0 {
        return Err(Failure::new(Exit::Invalid, "an agent's type is scheduler, autoscaler or canary"));
    }
    Ok(agents(session, agent_type).await?.iter().map(rows::agent).collect())
}

async fn fetch_approvals(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let is_wanted = |approval: &&pb::Approval| {
        let filters = [
            (&get.workload, &approval.workload),
            (&get.version, &approval.version),
            (&get.revision, &approval.revision_id),
        ];
        filters.iter().all(|(wanted, found)| wanted.as_ref().is_none_or(|wanted| wanted == *found))
    };
    let filter = pb::ListApprovalsRequest {
        namespace: or_empty(&get.namespace),
        check: or_empty(&get.name),
        all_clusters: !session.is_cluster_given,
        ..Default::default()
    };
    let found = approvals(session, filter).await?;
    Ok(found.iter().rev().filter(is_wanted).map(rows::approval).collect())
}

async fn fetch_nodes(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let question = pb::question::Question::ListNodes(pb::ListNodes {});
    let nodes = explain::ask(session, pb::AgentType::Autoscaler, question).await?.nodes;
    let is_wanted = |node: &&pb::NodeSummary| {
        let names = [
            node.name.as_str(),
            &node.instance,
            &node.group,
            slipway_core::text::short_node_name(&node.name),
        ];
        get.name.as_ref().is_none_or(|name| names.contains(&name.as_str()))
    };
    let found: Vec<_> = nodes.iter().filter(is_wanted).collect();
    // A group with no nodes is an empty list, and a watch waits for the name to appear.
    if found.is_empty()
        && !get.watch
        && let Some(name) = &get.name
    {
        let groups = resources(session, &session.cluster, Some(Kind::NodeGroup), &[]).await?;
        if groups.iter().all(|group| group.meta().name != *name) {
            return Err(Failure::new(Exit::NotFound, format!("there is no node or NodeGroup {name}")));
        }
    }
    Ok(found.into_iter().map(|node| rows::node(node, get.output.format)).collect())
}

async fn fetch_clusters(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let mut found = clusters(session).await?;
    if let Some(name) = &get.name {
        found.retain(|cluster| cluster.name == *name);
    }
    Ok(found.iter().map(rows::cluster).collect())
}

async fn fetch_objects(session: &Session, get: &Get) -> Result<Vec<Item>> {
    let mut found = resources(session, &session.cluster, kind(get.what), &get.selector).await?;
    if let Some(name) = &get.name {
        found.retain(|resource| resource.meta().name == *name);
    }
    Ok(found.iter().map(|resource| rows::resource(resource, get.what)).collect())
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

/// An item of a watch, which is printed only if it has changed since the last fetch.
struct Watched {
    item: Item,
    has_changed: bool,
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
        let mut watched = Vec::new();
        for item in items {
            let has_changed = before.remove(&item.key).is_none_or(|old| old.version != item.version);
            watched.push(Watched { item, has_changed });
        }
        // Runs and decisions drop off the end of the list, which is no deletion.
        if !matches!(get.what, Listed::Runs | Listed::Decisions) {
            for gone in before.into_values() {
                watched.push(Watched { item: gone.deleted(header.len()), has_changed: true });
            }
        }
        if matches!(format, Format::Yaml | Format::Json) {
            for row in watched.iter().filter(|row| row.has_changed) {
                print_item(&row.item.value, format)?;
            }
        } else {
            // Laid out with the unchanged rows, so that the columns stay where they were.
            let cells: Vec<_> = watched.iter().map(|row| row.item.cells.clone()).collect();
            let lines = table(header, &cells, overflow(get));
            // The first line is the header, which is printed once.
            let wanted = [is_first].into_iter().chain(watched.iter().map(|row| row.has_changed));
            for (line, is_wanted) in lines.iter().zip(wanted) {
                if is_wanted {
                    say(line)?;
                }
            }
        }
        if !has_reader() {
            return Ok(());
        }
        if !is_streamed {
            tokio::time::sleep(POLL).await;
        }
    }
}
