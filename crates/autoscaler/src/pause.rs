//! The stop button. It is a ConfigMap, so it works without the server and survives any restart.

use std::convert::Infallible;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use slipway_agent::Agent;
use slipway_agent::kubernetes::Kube;
use slipway_core::fleet::Pauses;
use slipway_core::time::Timestamp;
use tokio::sync::watch;

const NAME: &str = "slipway-pause";
const ALL: &str = "all";
const GROUP_PREFIX: &str = "group.";

fn read(map: Option<ConfigMap>) -> Pauses {
    let data = map.and_then(|map| map.data).unwrap_or_default();
    Pauses {
        all: data.contains_key(ALL),
        groups: data.keys().filter_map(|key| key.strip_prefix(GROUP_PREFIX)).map(str::to_owned).collect(),
    }
}

/// Pauses or resumes one NodeGroup, or the autoscaler as a whole. Returns what is paused afterwards.
pub async fn set(kube: &Kube, namespace: &str, group: Option<&str>, paused: bool) -> anyhow::Result<Pauses> {
    let key = group.map_or(ALL.to_owned(), |group| format!("{GROUP_PREFIX}{group}"));
    let data = json!({key: paused.then(|| Timestamp::now().to_string())});
    Ok(read(Some(kube.edit_config_map(namespace, NAME, data).await?)))
}

pub(crate) async fn current(agent: &Agent) -> anyhow::Result<Pauses> {
    agent.kube.config_map(&agent.namespace, NAME).await.map(read)
}

pub(crate) async fn follow(agent: &Agent, pauses: watch::Sender<Option<Pauses>>) -> Infallible {
    let publish = |map| {
        pauses.send_replace(Some(read(map)));
    };
    agent.kube.follow_config_map(&agent.namespace, NAME, publish).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paused(key: &str) -> Pauses {
        read(Some(ConfigMap { data: Some([(key.to_owned(), String::new())].into()), ..ConfigMap::default() }))
    }

    #[test]
    fn a_group_that_is_named_all_is_paused_alone() {
        assert!(paused("all").covers("web"));
        assert!(paused("group.all").covers("all") && !paused("group.all").covers("web"));
        assert_eq!([paused("web"), read(None)], [Pauses::default(), Pauses::default()]);
    }
}
