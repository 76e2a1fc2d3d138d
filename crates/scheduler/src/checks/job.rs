//! The `job` check. Each attempt's Job has a fixed name, so a new leader finds it and makes no second.

use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::batch::v1::{Job, JobSpec};
use k8s_openapi::api::core::v1::{Container, EnvVar, Event, Pod, PodTemplateSpec};
use kube::ResourceExt;
use kube::api::{Api, DeleteParams, ListParams, ObjectMeta, Preconditions};
use serde_json::json;
use slipway_agent::Agent;
use slipway_agent::kubernetes::{explain, has_code};
use slipway_core::gate::attempt::Outcome;
use slipway_core::gate::{CHECK_JOB_LABEL, RunRole, RunState, is_same_image, job_template};
use slipway_core::spec::{CheckScope, JobCheck};
use slipway_core::text::shorten;
use slipway_core::time::{Timestamp, after, elapsed};

use super::Attempt;

/// Long enough for a person to look at a finished Job, and for a new leader to find it.
const KEEP_SECONDS: i32 = 24 * 3600;
const LOG_TAIL_CHARS: usize = 1000;
const RETRY: Duration = Duration::from_secs(1);

fn environment(attempt: &Attempt<'_>) -> Vec<EnvVar> {
    let (identity, traceparent) = (&attempt.revision.identity, attempt.trace.to_string());
    let app = attempt.lineage.keptn_app.as_ref().unwrap_or(&identity.workload);
    let app_version = attempt.revision.version_in_app().to_owned();
    let keptn = json!({
        "workloadName": format!("{app}-{}", identity.workload),
        "appName": app,
        "appVersion": app_version,
        "workloadVersion": identity.version,
        "taskType": if attempt.run.role == RunRole::Post { "post" } else { "pre" },
        "objectType": if attempt.spec.per == CheckScope::App { "App" } else { "Workload" },
        "metadata": {"traceparent": traceparent},
    });
    let variables = [
        ("SLIPWAY_REVISION", &attempt.revision.id),
        ("SLIPWAY_NAMESPACE", &identity.namespace),
        ("SLIPWAY_WORKLOAD", &identity.workload),
        ("SLIPWAY_VERSION", &identity.version),
        ("SLIPWAY_APP", app),
        ("SLIPWAY_APP_VERSION", &app_version),
        ("SLIPWAY_IMAGES", &identity.images.join(" ")),
        ("TRACEPARENT", &traceparent),
        ("KEPTN_CONTEXT", &keptn.to_string()),
    ];
    // The kubelet expands $(NAME), and these values come from pods.
    variables
        .map(|(name, value)| EnvVar {
            name: name.to_owned(),
            value: Some(job_template::literal(value)),
            value_from: None,
        })
        .into()
}

fn build(name: &str, mut template: PodTemplateSpec, attempt: &Attempt<'_>) -> Job {
    let labels = [(CHECK_JOB_LABEL.to_owned(), attempt.revision.id.clone())];
    template.metadata.get_or_insert_default().labels.get_or_insert_default().extend(labels.clone());
    let pod = template.spec.get_or_insert_default();
    pod.restart_policy = Some("Never".into());
    for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
        container.env.get_or_insert_default().splice(0..0, environment(attempt));
        // The kubelet then puts the log's tail in the pod's status, so the agent needs no right to read logs.
        container.termination_message_policy.get_or_insert_with(|| "FallbackToLogsOnError".into());
    }
    let spec = JobSpec {
        template,
        backoff_limit: Some(0),
        // Only for when no agent is left to end it: the Job controller would delete the pod, and with it the reason.
        active_deadline_seconds: i64::try_from(attempt.spec.attempt_limit().as_secs() + 60).ok(),
        ttl_seconds_after_finished: Some(KEEP_SECONDS),
        ..Default::default()
    };
    Job {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some(labels.into()),
            ..Default::default()
        },
        spec: Some(spec),
        status: None,
    }
}

/// How the wait for a Job has ended.
enum Ending {
    Completed,
    /// With the reason that Kubernetes gives.
    Failed(String),
    Deleted,
    Overdue,
}

/// `None` until the Job has finished.
fn ending(job: &Job) -> Option<Ending> {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let last = conditions.find(|condition| {
        condition.status == "True" && matches!(condition.type_.as_str(), "Complete" | "Failed")
    })?;
    if last.type_ == "Complete" {
        Some(Ending::Completed)
    } else {
        Some(Ending::Failed(last.reason.clone().unwrap_or_default()))
    }
}

/// A call that got no answer may have made the Job, so it is repeated for up to `patience`.
async fn find_or_create(jobs: &Api<Job>, name: &str, job: &Job, patience: Duration) -> Result<Job, String> {
    let began = Instant::now();
    loop {
        let found = match jobs.create(&Default::default(), job).await {
            Err(error) if has_code(&error, 409) => jobs.get(name).await,
            created => created,
        };
        let is_final = |error: &kube::Error| matches!(error, kube::Error::Api(status) if status.code < 500 && status.code != 429);
        match found {
            Err(error) if !is_final(&error) && began.elapsed() < patience => {
                tracing::warn!(job = name, "cannot create the Job yet: {:#}", explain(error));
                tokio::time::sleep(RETRY).await;
            }
            found => return found.map_err(|error| format!("cannot create the Job: {:#}", explain(error))),
        }
    }
}

/// Whether `found` runs every container of `wanted`. Admission may have added others, or rewritten an
/// image's name.
fn does_all_of(found: &PodTemplateSpec, wanted: &PodTemplateSpec) -> bool {
    let call = |c: &Container| {
        (c.name.clone(), c.command.clone().unwrap_or_default(), c.args.clone().unwrap_or_default())
    };
    wanted.spec.iter().flat_map(|spec| &spec.containers).all(|ours| {
        found.spec.iter().flat_map(|spec| &spec.containers).any(|theirs| {
            call(ours) == call(theirs)
                && ours
                    .image
                    .as_ref()
                    .zip(theirs.image.as_ref())
                    .is_some_and(|(ours, theirs)| is_same_image(ours, theirs))
        })
    })
}

pub async fn run(agent: &Agent, check: &JobCheck, attempt: &Attempt<'_>) -> Result<Outcome, String> {
    let namespace = check.namespace.as_ref().unwrap_or(&attempt.revision.identity.namespace);
    let name = format!(
        "{}{}-{}",
        attempt.revision.job_prefix(&attempt.run.check),
        attempt.run.generation,
        attempt.run.attempts + 1
    );
    let jobs = agent.kube.namespaced::<Job>(namespace);
    let limit = attempt.spec.attempt_limit();
    let template = job_template::fill(&check.template.0, attempt.revision)?;
    let job = find_or_create(&jobs, &name, &build(&name, template.clone(), attempt), limit).await?;
    if !job.spec.as_ref().is_some_and(|spec| does_all_of(&spec.template, &template)) {
        return Err(format!("the Job {namespace}/{name} exists, and does not run what the Check says"));
    }
    let deadline = after(
        job.metadata.creation_timestamp.as_ref().map_or_else(Timestamp::now, |time| time.0),
        limit + Duration::from_secs(1),
    );
    let deadline = deadline.min(attempt.run.deadline(attempt.spec).unwrap_or(deadline));
    let wait = async {
        let mut versions = agent.kube.watch_one::<Job>(namespace, &name);
        while let Some(Some(version)) = versions.next().await {
            if let Some(ended) = ending(&version) {
                return ended;
            }
        }
        Ending::Deleted
    };
    let ended = match ending(&job) {
        Some(ended) => ended,
        None => tokio::select! {
            biased;
            ended = tokio::time::timeout(elapsed(Timestamp::now(), deadline), wait) => {
                ended.unwrap_or(Ending::Overdue)
            }
            why = refusal_of_pod(agent, namespace, &job) => {
                // The Job controller would go on trying, and might run it after the attempt has ended.
                delete(&jobs, &job).await;
                return Err(format!("the pod of the Job {namespace}/{name} was refused: {why}"));
            }
        },
    };
    let ended = match ended {
        // The watch may have been silent when the Job ended.
        Ending::Overdue => match read_live(&jobs, &name).await {
            Some(live) => ending(&live).unwrap_or(Ending::Overdue),
            None => Ending::Deleted,
        },
        in_time => in_time,
    };
    Ok(match ended {
        Ending::Completed => Outcome::of(true, format!("the Job {namespace}/{name} completed")),
        Ending::Failed(reason) => {
            let why = pod_report(agent, namespace, &name).await.trouble.unwrap_or(reason);
            Outcome::of(false, format!("the Job {namespace}/{name} failed: {why}"))
        }
        Ending::Deleted => Outcome::error(format!("the Job {namespace}/{name} was deleted before it ended")),
        Ending::Overdue => {
            let PodReport { may_have_started, trouble } = pod_report(agent, namespace, &name).await;
            delete(&jobs, &job).await;
            let (state, what) = if may_have_started {
                (RunState::TimedOut, "did not end")
            } else {
                (RunState::Error, "did not start")
            };
            let detail = trouble.map(|why| format!(": {why}")).unwrap_or_default();
            Outcome::new(state, format!("the Job {namespace}/{name} {what} in time{detail}"))
        }
    })
}

/// Tries until the API server answers. The run's own deadline ends the wait.
async fn read_live(jobs: &Api<Job>, name: &str) -> Option<Job> {
    loop {
        match jobs.get_opt(name).await {
            Ok(found) => return found,
            Err(error) => tracing::warn!(job = name, "cannot read the Job: {:#}", explain(error)),
        }
        tokio::time::sleep(RETRY).await;
    }
}

/// A failure is ignored: a Job that is left behind ends by its own deadline.
async fn delete(jobs: &Api<Job>, job: &Job) {
    let preconditions = Some(Preconditions { uid: job.uid(), resource_version: None });
    jobs.delete(&job.name_any(), &DeleteParams { preconditions, ..DeleteParams::background() }).await.ok();
}

/// Resolves only if admission refuses the Job's pod. Nothing but an Event of the Job controller says so.
async fn refusal_of_pod(agent: &Agent, namespace: &str, job: &Job) -> String {
    let events = agent.kube.namespaced::<Event>(namespace);
    let uid = job.metadata.uid.as_deref().unwrap_or_default();
    let of_job = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
    let pods = agent.kube.namespaced::<Pod>(namespace);
    let pods_of_job = ListParams::default().labels(&format!("batch.kubernetes.io/controller-uid={uid}"));
    let has_pod = || {
        let is_ours =
            |pod: &slipway_core::cluster::Pod| pod.owner.as_ref().is_some_and(|owner| &*owner.uid == uid);
        agent.view(|view| view.cluster.pods.values().any(|pod| is_ours(pod)))
    };
    loop {
        tokio::time::sleep(RETRY).await;
        if has_pod() {
            return std::future::pending().await;
        }
        let listed = events.list(&of_job).await;
        let failures =
            listed.into_iter().flatten().filter(|event| event.reason.as_deref() == Some("FailedCreate"));
        if let Some(message) = failures.filter_map(|event| event.message).find(|message| is_refusal(message))
            && pods.list_metadata(&pods_of_job).await.is_ok_and(|live| live.items.is_empty())
        {
            return shorten(message.trim_start_matches("Error creating: "), LOG_TAIL_CHARS);
        }
    }
}

/// Whether admission has said no for good. A webhook that is down, or a quota still being counted, has not.
fn is_refusal(message: &str) -> bool {
    ["is forbidden", "is invalid", "denied"].iter().any(|words| message.contains(words))
        && !message.contains("status unknown for quota")
}

struct PodReport {
    may_have_started: bool,
    /// What the pod's status says went wrong.
    trouble: Option<String>,
}

async fn pod_report(agent: &Agent, namespace: &str, job: &str) -> PodReport {
    let pods = agent
        .kube
        .namespaced::<Pod>(namespace)
        .list(&ListParams::default().labels(&format!("batch.kubernetes.io/job-name={job}")))
        .await;
    let pods = match pods {
        Ok(pods) => pods,
        Err(error) => {
            let trouble = Some(format!("its pod cannot be read: {:#}", explain(error)));
            return PodReport { may_have_started: true, trouble };
        }
    };
    let Some(status) = pods.into_iter().find_map(|pod| pod.status) else {
        return PodReport { may_have_started: false, trouble: Some("it has no pod".into()) };
    };
    let say = |reason: Option<&String>, message: Option<&String>| {
        let message = message.map_or("", |message| message.trim());
        let tail: String =
            message.chars().skip(message.chars().count().saturating_sub(LOG_TAIL_CHARS)).collect();
        format!("{}: {tail}", reason.map_or("", String::as_str)).trim_matches([':', ' ']).to_owned()
    };
    let states = || {
        status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .flatten()
            .filter_map(|container| container.state.as_ref())
    };
    let exited = states().filter_map(|state| state.terminated.as_ref()).find(|end| end.exit_code != 0);
    let waiting = states().find_map(|state| state.waiting.as_ref());
    let unplaced = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    let trouble = if let Some(end) = exited {
        Some(format!("exit code {}, {}", end.exit_code, say(end.reason.as_ref(), end.message.as_ref())))
    } else if let Some(wait) = waiting {
        Some(say(wait.reason.as_ref(), wait.message.as_ref()))
    } else {
        unplaced.map(|condition| say(condition.reason.as_ref(), condition.message.as_ref()))
    };
    PodReport { may_have_started: status.phase.as_deref() != Some("Pending"), trouble }
}
