//! What a drain writes on its Node. It never cordons, so it can never undo somebody else's cordon.

use anyhow::{anyhow, bail, ensure};
use k8s_openapi::api::core::v1 as k8s;
use kube::api::{DeleteParams, Preconditions};
use slipway_agent::kubernetes::{NodeEdit, explain, has_code};
use slipway_core::cluster::Node;
use slipway_core::drain::{ANNOTATION, LOAD_BALANCER_LABEL, Record, Step, node_protection};
use slipway_core::fleet::taints::{DRAINING, stamped};
use slipway_core::taint::TaintEffect;
use slipway_core::time::Timestamp;

use super::Drain;

impl Drain {
    async fn edit(&self, edit: impl FnMut(&Node) -> anyhow::Result<NodeEdit>) -> anyhow::Result<()> {
        self.agent.confirm_lease().await?;
        self.agent
            .kube
            .edit_node(&self.node, edit)
            .await?
            .then_some(())
            .ok_or_else(|| anyhow!("the node has gone"))
    }

    /// Taint, label and record go on in one write, so that none is ever there without the others.
    pub(super) async fn mark(&self, record: &mut Record) -> anyhow::Result<()> {
        self.edit(|live| {
            ensure!(live.taint(DRAINING).is_none(), "another autoscaler has marked the node");
            if let Some(annotation) = node_protection(live) {
                bail!("the node is protected by {annotation}");
            }
            record.added_label = live.label(LOAD_BALANCER_LABEL).is_none();
            record.since = Timestamp::now();
            Ok(NodeEdit {
                add_taint: Some(stamped(DRAINING, TaintEffect::NoSchedule, record.since)),
                labels: record
                    .added_label
                    .then(|| (LOAD_BALANCER_LABEL, Some("slipway".to_owned())))
                    .into_iter()
                    .collect(),
                annotations: vec![(ANNOTATION, Some(serde_json::to_string(record)?))],
                ..Default::default()
            })
        })
        .await
    }

    /// Records the next step, if the node is still ours to drain.
    pub(super) async fn advance(&self, record: &mut Record, step: Step) -> anyhow::Result<()> {
        (record.step, record.since) = (step, Timestamp::now());
        self.edit(|live| {
            ensure!(
                Record::of(live).is_some() && live.taint(DRAINING).is_some(),
                "somebody removed the drain's marks"
            );
            ensure!(
                record.reason != slipway_core::drain::Reason::Unready || !live.ready,
                "the node is ready again"
            );
            if let Some(annotation) = node_protection(live) {
                bail!("the node is protected by {annotation}");
            }
            Ok(NodeEdit {
                annotations: vec![(ANNOTATION, Some(serde_json::to_string(record)?))],
                ..Default::default()
            })
        })
        .await
    }

    /// Without our record, the taint is not ours to lift.
    pub(super) async fn unmark(&self) -> anyhow::Result<()> {
        let undo = |record: Record| NodeEdit {
            remove_taints: vec![DRAINING],
            labels: record.added_label.then_some((LOAD_BALANCER_LABEL, None)).into_iter().collect(),
            annotations: vec![(ANNOTATION, None)],
            ..Default::default()
        };
        self.agent.confirm_lease().await?;
        self.agent
            .kube
            .edit_node(&self.node, |live| Ok(Record::of(live).map(undo).unwrap_or_default()))
            .await
            .map(drop)
    }

    pub(super) async fn delete_node(&self) -> anyhow::Result<()> {
        let same_node = DeleteParams {
            preconditions: Some(Preconditions {
                uid: Some(self.node.uid.to_string()),
                resource_version: None,
            }),
            ..Default::default()
        };
        match self.agent.kube.global::<k8s::Node>().delete(&self.node.name, &same_node).await {
            Err(error) if !has_code(&error, 404) && !has_code(&error, 409) => Err(explain(error)),
            _ => Ok(()),
        }
    }
}
