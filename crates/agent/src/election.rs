//! Leader election on a Lease, by client-go's rules.
//!
//! kube-lease-manager would do the writes, but it trusts the other holder's wall clock and goes on
//! reporting leadership while renewals fail. Both could leave two replicas acting.

use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Api, ObjectMeta};
use parking_lot::Mutex;
use slipway_api::pb::AgentType;
use slipway_core::time::Timestamp;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::kubernetes::{Kube, explain, has_code};

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
    /// How long the Lease lasts. `None` turns the election off, and this replica always leads.
    duration: Option<Duration>,
    /// When this replica must stop unless it has renewed: well before another may take over.
    deadline: Mutex<Instant>,
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Election {
    pub fn new(
        kube: &Kube,
        namespace: &str,
        kind: AgentType,
        identity: &str,
        duration: Option<Duration>,
    ) -> Election {
        let name = format!("slipway-{}-agent", kind.name());
        Election {
            api: kube.namespaced(namespace),
            name,
            identity: identity.to_owned(),
            duration,
            deadline: Instant::now().into(),
        }
    }

    /// Runs `term` each time this replica takes the Lease, until a term ends by itself or `shutdown` comes.
    /// `announce` is told whether this replica leads.
    pub async fn run<F>(
        self: &Arc<Self>,
        shutdown: &CancellationToken,
        announce: impl Fn(bool),
        term: impl Fn() -> F,
    ) -> anyhow::Result<()>
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let Some(duration) = self.duration else {
            announce(true);
            return shutdown.run_until_cancelled(term()).await.unwrap_or(Ok(()));
        };
        while shutdown.run_until_cancelled(self.acquire(duration)).await.is_some() {
            tracing::info!(identity = self.identity, "became the leader");
            announce(true);
            // Renewals have a task of their own, so that a long plan does not delay them.
            let election = self.clone();
            let renewals = AbortOnDropHandle::new(tokio::spawn(async move { election.hold(duration).await }));
            let ended = tokio::select! {
                // After a freeze, the lost Lease is noticed before any work goes on.
                biased;
                () = self.expiry() => None,
                _ = renewals => None,
                () = shutdown.cancelled() => Some(Ok(())),
                result = term() => Some(result),
            };
            *self.deadline.lock() = Instant::now();
            announce(false);
            tracing::info!(identity = self.identity, "stopped leading");
            if let Some(result) = ended {
                timeout_at(Instant::now() + Duration::from_secs(3), self.release()).await.ok();
                return result;
            }
        }
        Ok(())
    }

    async fn expiry(&self) {
        loop {
            let deadline = *self.deadline.lock();
            if Instant::now() >= deadline {
                return;
            }
            sleep_until(deadline).await;
        }
    }

    /// The other holder's time is measured on our own clock, from when we last saw its record change.
    async fn acquire(&self, duration: Duration) {
        let mut seen: Option<LeaseSpec> = None;
        let mut changed_at = Instant::now();
        loop {
            let attempt = async {
                let lease = self.api.get_opt(&self.name).await?;
                let spec = lease.as_ref().and_then(|lease| lease.spec.clone());
                if spec != seen {
                    seen = spec;
                    changed_at = Instant::now();
                }
                let their_duration = match seen.as_ref().and_then(|spec| spec.lease_duration_seconds) {
                    Some(seconds) => Duration::from_secs(seconds.unsigned_abs().into()),
                    None => duration,
                };
                let is_free =
                    lease.as_ref().is_none_or(|lease| ["", &self.identity].contains(&holder(lease)))
                        || changed_at.elapsed() > their_duration;
                if is_free { self.write(lease, duration).await.map(|()| true) } else { Ok(false) }
            };
            match attempt.await {
                Ok(true) => return,
                Err(error) if !has_code(&error, 409) => {
                    tracing::warn!("cannot take the Lease {}: {:#}", self.name, explain(error))
                }
                _ => {}
            }
            sleep(duration / 15).await;
        }
    }

    async fn write(&self, current: Option<Lease>, duration: Duration) -> kube::Result<()> {
        let (started, now) = (Instant::now(), Some(MicroTime(Timestamp::now())));
        let mut lease = current.unwrap_or_else(|| Lease {
            metadata: ObjectMeta { name: Some(self.name.clone()), ..Default::default() },
            spec: None,
        });
        let is_takeover = holder(&lease) != self.identity;
        let spec = lease.spec.take().unwrap_or_default();
        lease.spec = Some(LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(duration.as_secs_f64().ceil() as i32),
            acquire_time: if is_takeover { now.clone() } else { spec.acquire_time },
            lease_transitions: Some(
                spec.lease_transitions.map_or(0, |count| count.saturating_add(is_takeover.into())),
            ),
            renew_time: now,
            ..spec
        });
        match lease.metadata.resource_version {
            Some(_) => self.api.replace(&self.name, &Default::default(), &lease).await?,
            None => self.api.create(&Default::default(), &lease).await?,
        };
        *self.deadline.lock() = started + duration * 2 / 3;
        Ok(())
    }

    /// Renews, and returns when the Lease is lost or could not be renewed in time.
    async fn hold(&self, duration: Duration) {
        loop {
            sleep(duration * 2 / 15).await;
            let deadline = *self.deadline.lock();
            let renewal = async {
                match self.api.get_opt(&self.name).await? {
                    Some(lease) if holder(&lease) == self.identity && Instant::now() < deadline => {
                        self.write(Some(lease), duration).await.map(|()| true)
                    }
                    _ => Ok(false),
                }
            };
            // A try on a connection that has died must leave time for one on another.
            match timeout_at(deadline.min(Instant::now() + duration / 3), renewal).await {
                Ok(Ok(true)) => {}
                Ok(Err(_)) if Instant::now() >= deadline => return,
                Ok(Err(error)) => {
                    tracing::warn!("cannot renew the Lease {}: {:#}", self.name, explain(error))
                }
                Err(_) if Instant::now() < deadline => {
                    tracing::warn!("a renewal of the Lease {} got no answer", self.name)
                }
                Ok(Ok(false)) | Err(_) => return,
            }
        }
    }

    /// A renewal that was cut off may still land, so a conflict is worth another try.
    async fn release(&self) {
        while let Ok(mut lease) = self.api.get(&self.name).await
            && holder(&lease) == self.identity
        {
            if let Some(spec) = &mut lease.spec {
                spec.holder_identity = Some(String::new());
                spec.lease_duration_seconds = Some(1);
            }
            let written = self.api.replace(&self.name, &Default::default(), &lease).await;
            let is_conflict = written.is_err_and(|error| has_code(&error, 409));
            if !is_conflict {
                return;
            }
        }
    }

    pub async fn confirm(&self) -> anyhow::Result<()> {
        if self.duration.is_none() {
            return Ok(());
        }
        let lease = self.api.get(&self.name).await.map_err(explain)?;
        if holder(&lease) != self.identity || Instant::now() >= *self.deadline.lock() {
            bail!("this replica no longer holds the Lease {}", self.name);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use kube::client::Body;

    use super::*;

    /// An API server that keeps one free Lease, and notes when it is written.
    fn leases(writes: Arc<Mutex<Vec<Instant>>>) -> Api<Lease> {
        let stored = Arc::new(Mutex::new(br#"{"metadata": {"resourceVersion": "1"}}"#.to_vec()));
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let (stored, writes) = (stored.clone(), writes.clone());
            async move {
                if request.method() == http::Method::PUT {
                    let lease = request.into_body().collect_bytes().await.unwrap();
                    *stored.lock() = lease.to_vec();
                    writes.lock().push(Instant::now());
                }
                Ok::<_, Infallible>(http::Response::new(Body::from(stored.lock().clone())))
            }
        });
        Api::default_namespaced(kube::Client::new(service, "default"))
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_plan_that_takes_longer_than_the_lease_lasts_does_not_lose_it() {
        let (duration, writes) = (Duration::from_secs(3), Arc::default());
        let election = Arc::new(Election {
            api: leases(Arc::clone(&writes)),
            name: "lease".into(),
            identity: "us".into(),
            duration: Some(duration),
            deadline: Instant::now().into(),
        });
        let long_plan = || async {
            std::thread::sleep(duration * 4 / 3);
            election.confirm().await
        };
        election.run(&CancellationToken::new(), |_| {}, long_plan).await.unwrap();
        assert!(writes.lock().windows(2).all(|pair| pair[1] - pair[0] < duration));
    }
}
