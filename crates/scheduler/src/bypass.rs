//! Opens the gate from outside, with nothing but the Kubernetes API, and closes it again.
//! Every step may be repeated, so a command that was cut off is simply run again.

use std::time::Duration;

use anyhow::{Context, bail};
use futures::StreamExt;
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingAdmissionPolicy};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use kube::api::{Api, DeleteParams, ListParams, Patch};
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use slipway_agent::bypass::{Act, Bypass, NAME};
use slipway_agent::kubernetes::{Kube, explain, has_code};
use slipway_agent::{Agent, View, report_of};
use slipway_api::pb;
use slipway_core::decision::{Action, Subject};
use slipway_core::gate::GATE;
use slipway_core::time::{Timestamp, elapsed, rfc3339};
use tokio::time::Instant;

/// On the webhook configuration and the admission policy. Its value is the agents' namespace.
const LABEL: &str = "slipway.dev/bypassable";
/// On each pod that the command freed: when.
const ANNOTATION: &str = "slipway.dev/bypassed";
/// A PodTemplate of a kube-scheduler without our extender, and the Deployment that is made from it.
pub const SCHEDULER: &str = "slipway-bypass-scheduler";
/// An API server takes a moment to act on a changed webhook or policy.
const ADMISSION_LAG: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(30);
/// Each new leader reports a bypass that has ended this recently, since no agent may have been running then.
const NEWS_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_WRITES: usize = 32;

pub struct Switch {
    kube: Kube,
    pub namespace: String,
}

/// The labelled objects of one kind. A cluster that does not serve the kind has none.
async fn labelled<K>(api: &Api<K>, selector: &str) -> anyhow::Result<Vec<K>>
where
    K: Clone + serde::de::DeserializeOwned + std::fmt::Debug,
{
    match api.list(&ListParams::default().labels(selector)).await {
        Err(error) if has_code(&error, 404) => Ok(Vec::new()),
        listed => Ok(listed.map_err(explain)?.items),
    }
}

impl Switch {
    /// Without a namespace, takes the one that the installed webhook or policy names, else `default`.
    pub async fn find(kube: Kube, namespace: Option<String>, default: &str) -> anyhow::Result<Switch> {
        let (webhooks, policies) =
            (kube.global::<MutatingWebhookConfiguration>(), kube.global::<ValidatingAdmissionPolicy>());
        let (webhooks, policies) = (labelled(&webhooks, LABEL).await?, labelled(&policies, LABEL).await?);
        let labels = webhooks.iter().map(ResourceExt::labels).chain(policies.iter().map(ResourceExt::labels));
        let mut installed: Vec<_> = labels.filter_map(|labels| labels.get(LABEL).cloned()).collect();
        installed.sort();
        installed.dedup();
        let namespace = match (namespace, installed.as_slice()) {
            (Some(given), [_, ..]) if !installed.contains(&given) => {
                bail!("Slipway's gate is installed in {}, not in {given}", installed.join(" and "))
            }
            (Some(given), _) => given,
            (None, []) => default.to_owned(),
            (None, [only]) => only.clone(),
            (None, _) => bail!("Slipway is installed in {}; give --namespace", installed.join(" and ")),
        };
        Ok(Switch { kube, namespace })
    }

    /// Whether a scheduler agent has ever run in the namespace, and so will see the record.
    pub async fn is_watched(&self) -> anyhow::Result<bool> {
        slipway_agent::shelf::has_run(&self.kube, pb::AgentType::Scheduler, &self.namespace).await
    }

    /// Writes the record, unless it says so already. Returns it as it now stands.
    pub async fn record(&self, on: bool, reason: String) -> anyhow::Result<Option<Bypass>> {
        let known = Bypass::read(self.kube.config_map(&self.namespace, NAME).await?);
        let review =
            self.kube.global::<SelfSubjectReview>().create(&Default::default(), &Default::default()).await;
        let by = review.ok().and_then(|review| review.status?.user_info?.username);
        let act = Act { at: Timestamp::now(), by: by.unwrap_or_else(|| "an unknown user".into()) };
        let next = match known {
            Some(current) if current.is_on() && !on => Bypass { ended: Some(act), ..current },
            Some(current) if current.is_on() => return Ok(Some(current)),
            _ if on => Bypass { began: act, ended: None, reason },
            _ => return Ok(known),
        };
        self.kube.edit_config_map(&self.namespace, NAME, json!(next.data())).await?;
        Ok(Some(next))
    }

    /// Has the webhook and the policy match nothing, or all that they did before. Returns their names.
    ///
    /// The condition is a list entry of our own, so an upgrade of the chart neither drops nor disputes it.
    pub async fn suspend_admission(&self, on: bool) -> anyhow::Result<Vec<String>> {
        let selector = format!("{LABEL}={}", self.namespace);
        let conditions = match on {
            true => json!([{"name": NAME, "expression": "false"}]),
            false => json!([{"name": NAME, "$patch": "delete"}]),
        };
        let (webhooks, policies) = (
            self.kube.global::<MutatingWebhookConfiguration>(),
            self.kube.global::<ValidatingAdmissionPolicy>(),
        );
        let mut changed = Vec::new();
        for found in labelled(&webhooks, &selector).await? {
            let each =
                found.webhooks.iter().flatten().filter(|webhook| on || webhook.match_conditions.is_some());
            let each: Vec<Value> =
                each.map(|webhook| json!({"name": webhook.name, "matchConditions": conditions})).collect();
            let patch = Patch::Strategic(json!({"webhooks": each}));
            webhooks.patch(&found.name_any(), &Default::default(), &patch).await.map_err(explain)?;
            changed.push(format!("the webhook {}", found.name_any()));
        }
        for found in labelled(&policies, &selector).await? {
            if on || found.spec.as_ref().is_some_and(|spec| spec.match_conditions.is_some()) {
                let patch = Patch::Strategic(json!({"spec": {"matchConditions": conditions}}));
                policies.patch(&found.name_any(), &Default::default(), &patch).await.map_err(explain)?;
            }
            changed.push(format!("the admission policy {}", found.name_any()));
        }
        Ok(changed)
    }

    /// Starts the scheduler that places permit pods without asking an agent. `false` if none is installed.
    pub async fn start_scheduler(&self) -> anyhow::Result<bool> {
        let found =
            self.kube.namespaced::<PodTemplate>(&self.namespace).get_opt(SCHEDULER).await.map_err(explain)?;
        let Some(found) = found else { return Ok(false) };
        let labels = found.template.as_ref().and_then(|template| template.metadata.as_ref()?.labels.as_ref());
        let deployment = serde_json::from_value(json!({
            "metadata": {"name": SCHEDULER, "labels": labels, "ownerReferences": Vec::from_iter(found.owner_ref(&()))},
            "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": found.template},
        }))?;
        let deployments = self.kube.namespaced::<Deployment>(&self.namespace);
        match deployments.create(&Default::default(), &deployment).await {
            Err(error) if !has_code(&error, 409) => Err(explain(error)),
            _ => Ok(true),
        }
    }

    /// `false` if it was not running.
    pub async fn stop_scheduler(&self) -> anyhow::Result<bool> {
        let deployments = self.kube.namespaced::<Deployment>(&self.namespace);
        match deployments.delete(SCHEDULER, &DeleteParams::background()).await {
            Err(error) if has_code(&error, 404) => Ok(false),
            deleted => deleted.map(|_| true).map_err(explain),
        }
    }

    /// Removes our gate from every pod, and goes on until the webhook can have added no more. Returns how many.
    pub async fn free_pods(&self) -> anyhow::Result<usize> {
        let (started, mut freed) = (Instant::now(), 0);
        loop {
            let is_settled = started.elapsed() > ADMISSION_LAG;
            let gated = futures::stream::iter(self.gated_pods().await?);
            let results: Vec<_> =
                gated.map(|pod| self.free(pod)).buffer_unordered(MAX_WRITES).collect().await;
            freed += results.iter().filter(|result| matches!(result, Ok(true))).count();
            let refusals: Vec<_> = results.into_iter().filter_map(Result::err).collect();
            let left = refusals.len();
            match refusals.into_iter().next() {
                None if is_settled => return Ok(freed),
                Some(first) if started.elapsed() > PATIENCE => {
                    return Err(first).context(format!("{freed} pods were freed, and {left} could not be"));
                }
                _ => tokio::time::sleep(ADMISSION_LAG / 4).await,
            }
        }
    }

    async fn gated_pods(&self) -> anyhow::Result<Vec<Pod>> {
        let (mut gated, mut page) = (Vec::new(), ListParams::default().fields("spec.nodeName=").limit(500));
        loop {
            let listed = Api::<Pod>::all(self.kube.client()).list(&page).await.map_err(explain)?;
            let is_gated = |pod: &Pod| {
                pod.spec
                    .iter()
                    .flat_map(|spec| spec.scheduling_gates.iter().flatten())
                    .any(|gate| gate.name == GATE)
            };
            gated.extend(listed.items.into_iter().filter(is_gated));
            page.continue_token = listed.metadata.continue_.filter(|token| !token.is_empty());
            if page.continue_token.is_none() {
                return Ok(gated);
            }
        }
    }

    /// `false` if the pod has gone.
    async fn free(&self, pod: Pod) -> anyhow::Result<bool> {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let patch = Patch::Strategic(json!({
            "metadata": {"annotations": {ANNOTATION: rfc3339(Timestamp::now())}},
            "spec": {"schedulingGates": [{"$patch": "delete", "name": GATE}]},
        }));
        match self.kube.namespaced::<Pod>(&namespace).patch_metadata(&name, &Default::default(), &patch).await
        {
            Err(error) if has_code(&error, 404) => Ok(false),
            patched => patched.map(|_| true).map_err(explain).with_context(|| format!("{namespace}/{name}")),
        }
    }
}

/// The leader's part: an alert while a bypass is on, and a decision on the server for each change.
pub(crate) fn report(agent: &Agent, view: &View<'_>) {
    let alert = |bypass| {
        pb::Alert::new(
            Subject::Bypass,
            format!("no pod is held: it was {bypass}; `slipway bypass off` ends it"),
        )
    };
    agent.set_alerts("bypass", view.bypass.filter(|bypass| bypass.is_on()).map(alert).into_iter().collect());
    let is_news =
        |bypass: &&Bypass| bypass.ended.as_ref().is_none_or(|end| elapsed(end.at, view.now) < NEWS_FOR);
    if let Some(bypass) = view.bypass.filter(is_news) {
        let action = if bypass.is_on() { Action::BypassOn } else { Action::BypassOff };
        agent.record(report_of(Subject::Bypass, action, bypass));
    }
}
