//! The canary agent, which keeps each Canary's DaemonSet and gives each node a verdict, and the
//! probe server that the canary pods run.

mod placement;
pub mod probe;
mod verdicts;
mod writes;

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use slipway_agent::index::Table;
use slipway_agent::{Agent, answers};
use tokio::sync::watch;

pub struct Options {
    /// For a Canary that names no image. By default, that of the pod that the agent runs in.
    pub image: Option<String>,
}

/// By Canary, why its objects are not as specified.
type Problems = BTreeMap<String, String>;
type NodeCounts = Family<[(&'static str, String); 2], Gauge>;

pub fn start(
    agent: Arc<Agent>,
    options: Options,
    registry: &mut Registry,
    ready: watch::Sender<bool>,
) -> impl Future<Output = anyhow::Result<()>> + use<> {
    let counts = NodeCounts::default();
    registry.register("canary_nodes", "Nodes, by Canary and state", counts.clone());
    async move {
        let image = match options.image {
            Some(image) => Some(image),
            None => own_image(&agent).await,
        };
        let lead = || async {
            let (problems, known_problems) = watch::channel(Problems::new());
            let answer = async {
                loop {
                    let request = agent.request().await;
                    match request.explained_node() {
                        Some(named) => {
                            let answer = agent.view(|view| answers::explain_node(view, named));
                            request.reply(answer);
                        }
                        None => request.decline(),
                    }
                }
            };
            tokio::select! {
                never = placement::keep(&agent, image.as_deref(), problems) => match never {},
                result = verdicts::gather(&agent, known_problems, &counts) => result,
                result = answer => result,
            }
        };
        agent.run(&[Table::Pods, Table::Nodes], &ready, lead).await
    }
}

async fn own_image(agent: &Agent) -> Option<String> {
    let (pods, name) = (agent.kube.namespaced::<Pod>(&agent.namespace), std::env::var("HOSTNAME").ok()?);
    let pod = loop {
        match pods.get(&name).await {
            Ok(pod) => break pod,
            Err(kube::Error::Api(status)) if matches!(status.code, 400..=428) => return None,
            Err(_) => {
                let pause = tokio::time::sleep(std::time::Duration::from_secs(1));
                agent.shutdown.run_until_cancelled(pause).await?;
            }
        }
    };
    let containers = pod.spec?.containers;
    let is_agent = |words: &Option<Vec<String>>| words.iter().flatten().any(|word| word == "canary");
    let own = containers.iter().find(|container| is_agent(&container.args) || is_agent(&container.command));
    own.or(containers.first())?.image.clone()
}
