//! Terminates the instance, once.

use std::time::Duration;

use slipway_api::trace::Span;
use slipway_core::cloud::{CloudError, Lifecycle};
use slipway_core::cluster::Name;
use slipway_core::drain::{Record, Step};
use slipway_core::time::{Timestamp, after};

use super::{Drain, Ending, RETRY};
use crate::cloud::Look;
use crate::registration::possible_nodes;

/// The call has no idempotency token and AWS's reads lag its writes. A call that may have been made
/// is taken to have failed only if the instance is still in service this much later.
const AWS_LAG: Duration = Duration::from_secs(10);
const MAX_CALLS: u32 = 6;

impl Drain {
    /// Another Node of the same instance, whose pods this drain has not looked at.
    async fn twin(&self, record: &Record) -> anyhow::Result<Option<Name>> {
        let nodes = possible_nodes(&self.agent, &record.instance).await?;
        let twin =
            nodes.into_iter().find(|node| node.name != self.node.name && node.ready && !node.anonymous);
        Ok(twin.map(|node| node.name))
    }

    pub(super) async fn terminate(&self, record: &mut Record) -> Result<Look, Ending> {
        let mut in_doubt = record.step == Step::Terminating;
        let (mut calls, mut last_error) = (0, String::new());
        loop {
            if !in_doubt {
                self.await_fresh_view().await?;
            }
            let turn = self.access.lock(&record.auto_scaling_group).await;
            let mut look = tokio::select! {
                look = self.access.look(&record.auto_scaling_group) => look,
                Err(ending) = self.pause_until(Timestamp::MAX), if !in_doubt => return Err(ending),
            };
            let Some(group) = &mut look.found else {
                return Err(Ending::Failed("its Auto Scaling group has gone".into()));
            };
            let weight =
                match group.instance(&record.instance).map(|instance| (&instance.state, instance.weight)) {
                    Some((Lifecycle::Live, weight)) => weight,
                    Some((Lifecycle::Terminating, _)) => return Ok(look),
                    None if in_doubt => return Ok(look),
                    None => return Err(Ending::Failed("its instance has left the group".into())),
                    Some((Lifecycle::Other(state), _)) => {
                        return Err(Ending::Failed(format!("its instance is in the state {state}")));
                    }
                };
            if in_doubt && Timestamp::now() < after(record.since, AWS_LAG) {
                drop(turn);
                tokio::time::sleep(RETRY).await;
                continue;
            }

            self.check_abort()?;
            if calls == MAX_CALLS {
                return Err(Ending::Failed(last_error));
            }
            if crate::pause::current(&self.agent).await?.covers(&record.group) {
                return Err(Ending::CalledOff("it is paused".into()));
            }
            // Weighted instances may overshoot the desired capacity. Raising it to what runs launches nothing.
            if record.decrement
                && group.desired < group.min + weight
                && group.live_units() >= group.min + weight
            {
                self.agent.confirm_lease().await?;
                group.desired = group.min + weight;
                self.access
                    .cloud
                    .set_desired(&group.name, group.desired)
                    .await
                    .map_err(|error| Ending::Failed(error.to_string()))?;
            }
            if record.decrement && group.desired < group.min + weight {
                return Err(Ending::Failed("the Auto Scaling group is at its minimum".into()));
            }
            self.advance(record, Step::Terminating).await?;
            if let Some((pod, _)) =
                self.remaining(self.pods().await?, record)?.first().filter(|_| !record.reason.is_forced())
            {
                return Err(Ending::CalledOff(format!("the pod {pod} is on the node")));
            }
            if let Some(twin) = self.twin(record).await? {
                return Err(Ending::CalledOff(format!("its instance has registered again, as {twin}")));
            }
            self.agent.confirm_lease().await?;
            calls += 1;
            let span = Span::new("TerminateInstanceInAutoScalingGroup", Some(self.span.context))
                .with("instance", &record.instance);
            let terminated = self.access.cloud.terminate(&record.instance, record.decrement).await;
            span.failed(terminated.as_ref().err()).emit();
            match terminated {
                // Shown as done at once, whatever AWS's reads say for now.
                Ok(()) => {
                    group.instances.retain(|instance| instance.id != record.instance);
                    group.desired -= if record.decrement { weight } else { 0 };
                    return Ok(Look { at: tokio::time::Instant::now(), ..look });
                }
                Err(CloudError::Refused(why)) => (calls, last_error) = (MAX_CALLS, why),
                Err(CloudError::Throttled(why)) => last_error = why,
                Err(CloudError::Unknown(why)) => {
                    (in_doubt, record.since, last_error) = (true, Timestamp::now(), why)
                }
            }
            drop(turn);
            tokio::time::sleep(if calls == MAX_CALLS { RETRY } else { RETRY * calls }).await;
        }
    }
}
