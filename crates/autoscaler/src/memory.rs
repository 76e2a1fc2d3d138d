//! Keeps the autoscaler's memory in the cluster, as one line of JSON for each group.

use std::time::Duration;

use anyhow::Context;
use slipway_agent::Agent;
use slipway_agent::kubernetes::Kube;
use slipway_agent::shelf::Shelf;
use slipway_api::pb;
use slipway_core::fleet::{GroupMemory, Memory};
use tokio::sync::Mutex;

const ALERTS: &str = "memory";
const PURPOSE: &str = "memory";
const SAVE_LIMIT: Duration = Duration::from_secs(8);

pub struct Store(Mutex<Shelf>);

impl Store {
    pub fn new(agent: &Agent) -> Store {
        Store(Mutex::new(Shelf::new(agent, PURPOSE)))
    }

    pub async fn load(&self, agent: &Agent) -> Memory {
        let bytes = loop {
            match self.0.lock().await.load().await {
                Ok(bytes) => break bytes.unwrap_or_default(),
                Err(error) => {
                    let message = format!("does nothing until it can read its memory: {error:#}");
                    agent.set_alerts(ALERTS, vec![pb::Alert::new("autoscaler", message)]);
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        agent.set_alerts(ALERTS, Vec::new());
        from_lines(&bytes)
    }

    pub async fn save(&self, memory: &Memory) -> anyhow::Result<()> {
        let mut lines = Vec::new();
        for (name, group) in memory {
            lines.push((name.clone(), to_line(name, group)?));
        }
        let mut shelf = self.0.lock().await;
        tokio::time::timeout(SAVE_LIMIT, shelf.save(lines))
            .await
            .context("the Kubernetes API does not answer")?
    }
}

/// The Auto Scaling groups for which, by the autoscaler's saved memory, instances are yet to be attached.
pub async fn groups_with_launches(kube: &Kube, namespace: &str) -> anyhow::Result<Vec<String>> {
    let bytes = slipway_agent::shelf::try_peek(kube, pb::AgentType::Autoscaler, namespace, PURPOSE).await?;
    let groups = from_lines(&bytes.unwrap_or_default()).into_iter();
    Ok(groups.filter(|(_, group)| group.is_launching()).map(|(name, _)| name).collect())
}

fn to_line(name: &str, group: &GroupMemory) -> serde_json::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(&(name, group))?;
    line.push(b'\n');
    Ok(line)
}

fn from_lines(bytes: &[u8]) -> Memory {
    let mut memory = Memory::new();
    for line in bytes.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
        match serde_json::from_slice::<(String, GroupMemory)>(line) {
            Ok((name, group)) => {
                memory.insert(name, group);
            }
            Err(error) => tracing::warn!("a group's memory is damaged, and starts afresh: {error}"),
        }
    }
    memory
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_line_costs_only_its_own_group() {
        let group = GroupMemory { owed: 2, ..GroupMemory::default() };
        let [first, mut second, third] = ["a\nb", "c", "d"].map(|name| to_line(name, &group).unwrap());
        second.remove(0);
        let memory = from_lines(&[first, second, third].concat());
        assert_eq!(memory, Memory::from([("a\nb".to_owned(), group.clone()), ("d".to_owned(), group)]));
    }
}
