//! Keeps the autoscaler's memory in the cluster, as one line of JSON for each group.

use std::time::Duration;

use anyhow::Context;
use slipway_agent::Agent;
use slipway_agent::shelf::Shelf;
use slipway_api::pb;
use slipway_core::fleet::{GroupMemory, Memory};

pub const ALERTS: &str = "memory";
/// Operators' requests wait for a save, and must still be answered in time.
const SAVE_LIMIT: Duration = Duration::from_secs(8);

pub struct Keeper {
    shelf: Shelf,
    saved: Memory,
    pub groups: Memory,
}

impl Keeper {
    pub async fn load(agent: &Agent) -> Keeper {
        let mut shelf = Shelf::new(agent, "memory");
        let bytes = loop {
            match shelf.load().await {
                Ok(bytes) => break bytes.unwrap_or_default(),
                Err(error) => {
                    let message = format!("does nothing until it can read its memory: {error:#}");
                    agent.set_alerts(ALERTS, vec![pb::Alert::new("autoscaler", message)]);
                }
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        };
        let lines = bytes
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.is_empty())
            .map(serde_json::from_slice::<(String, GroupMemory)>);
        let groups: Memory = lines
            .filter_map(|line| {
                line.inspect_err(|error| {
                    tracing::warn!("a group's memory is damaged, and starts afresh: {error}")
                })
                .ok()
            })
            .collect();
        Keeper { shelf, saved: groups.clone(), groups }
    }

    pub async fn save(&mut self) -> anyhow::Result<()> {
        if self.groups != self.saved {
            let line = |entry: (&String, &GroupMemory)| {
                Ok((entry.0.clone(), (serde_json::to_string(&entry)? + "\n").into_bytes()))
            };
            let save = self.shelf.save(self.groups.iter().map(line).collect::<anyhow::Result<_>>()?);
            tokio::time::timeout(SAVE_LIMIT, save).await.context("the Kubernetes API does not answer")??;
            self.saved.clone_from(&self.groups);
        }
        Ok(())
    }
}
