//! Stands between the autoscaler and moto: records every call, and makes AWS misbehave on request.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::fleet_model::{FleetModel, Handling};
use crate::host::{Task, http};

pub type Params = BTreeMap<String, String>;

/// Calls that change no group, and whose answers are not to be repeated.
const BESIDE_THE_GROUPS: [&str; 4] = ["GetProducts", "GetParameters", "ReceiveMessage", "DeleteMessage"];

#[derive(Clone)]
pub enum Fault {
    Throttle,
    /// As EC2 answers a call that the policy does not allow.
    Refuse,
    /// The call is carried out, and its caller gets a server error.
    LoseReply,
    /// The call is neither carried out nor answered.
    Hang,
    /// For what moto lacks.
    Answer(String),
}

#[derive(Default)]
pub struct Faults {
    /// By action, what happens to its next calls.
    pub next: HashMap<String, Vec<Fault>>,
    pub always: HashMap<String, Fault>,
    /// Groups that cannot launch, each with the desired capacity that was last asked of it.
    pub out_of_capacity: HashMap<String, Option<u32>>,
    pub fleets: FleetModel,
    /// Lists groups one to a page.
    pub short_pages: bool,
    /// Text to replace in every reply.
    pub rewrites: Vec<(String, String)>,
    /// Repeats moto's answer to a read until the next write, as a cloud that answers at once would.
    pub answers_at_once: bool,
    /// Added to every call.
    pub delay: Duration,
    pub calls: Vec<Params>,
    /// When each `SetDesiredCapacity` arrived.
    pub resized_at: Vec<SystemTime>,
}

/// EKS names a call by its method and path, and the other services by its body.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Read {
    method: Method,
    uri: String,
    body: Vec<u8>,
}

/// The reads that have been seen, each with its headers and its answer since the last write.
#[derive(Default)]
struct Answers {
    known: HashMap<Read, (HeaderMap, Option<String>)>,
    writes: u64,
}

struct Shared {
    upstream: String,
    faults: Arc<Mutex<Faults>>,
    answers: Mutex<Answers>,
    writes: Arc<Notify>,
}

pub struct FaultProxy {
    pub url: String,
    pub faults: Arc<Mutex<Faults>>,
    _task: Task,
}

impl FaultProxy {
    /// `writes` is notified when a group may have changed.
    pub fn start(upstream: &str, writes: Arc<Notify>) -> FaultProxy {
        let faults = Arc::<Mutex<Faults>>::default();
        let shared = Arc::new(Shared {
            upstream: upstream.to_owned(),
            faults: faults.clone(),
            answers: Mutex::default(),
            writes,
        });
        let (_task, url) = Task::serve(axum::Router::new().fallback(relay).with_state(shared));
        FaultProxy { url, faults, _task }
    }

    pub fn fail_next(&self, action: &str, faults: &[Fault]) {
        self.faults.lock().next.insert(action.to_owned(), faults.to_vec());
    }

    pub fn calls(&self, action: &str) -> Vec<Params> {
        self.faults
            .lock()
            .calls
            .iter()
            .filter(|call| call.get("Action").is_some_and(|name| name == action))
            .cloned()
            .collect()
    }

    /// Each desired capacity that has been asked of a group.
    pub fn resizes(&self, group: &str) -> Vec<u32> {
        self.calls("SetDesiredCapacity")
            .iter()
            .filter(|call| call["AutoScalingGroupName"] == group)
            .map(|call| call["DesiredCapacity"].parse().unwrap())
            .collect()
    }
}

fn reply(action: &str, result: &str) -> (StatusCode, String) {
    (
        StatusCode::OK,
        format!("<{action}Response><{action}Result>{result}</{action}Result></{action}Response>"),
    )
}

fn error(status: StatusCode, code: &str) -> (StatusCode, String) {
    (
        status,
        format!(
            "<ErrorResponse><Error><Code>{code}</Code><Message>injected</Message></Error></ErrorResponse>"
        ),
    )
}

fn ec2_error(status: StatusCode, code: &str) -> (StatusCode, String) {
    let error = format!("<Error><Code>{code}</Code><Message>injected</Message></Error>");
    (status, format!("<Response><Errors>{error}</Errors></Response>"))
}

impl Faults {
    /// AWS accepts a size that it cannot launch, and says so only in the group's activities.
    fn without_capacity(&mut self, action: &str, params: &Params) -> Option<(StatusCode, String)> {
        let asked = self.out_of_capacity.get_mut(params.get("AutoScalingGroupName")?)?;
        let failure = format!(
            "<Activities><member><Description>Launching a new EC2 instance</Description><StartTime>{}</StartTime><StatusCode>Failed</StatusCode>\
             <StatusMessage>InsufficientInstanceCapacity</StatusMessage></member></Activities>",
            jiff::Timestamp::now()
        );
        match action {
            "SetDesiredCapacity" => *asked = params.get("DesiredCapacity")?.parse().ok(),
            "DescribeScalingActivities" => return Some(reply(action, &failure)),
            _ => return None,
        }
        Some(reply(action, ""))
    }

    fn note_termination(&mut self, params: &Params, reply: &str) {
        let decrements = params.get("ShouldDecrementDesiredCapacity").is_some_and(|flag| flag == "true");
        if !decrements {
            return;
        }
        for (group, asked) in &mut self.out_of_capacity {
            if reply.contains(&format!("<AutoScalingGroupName>{group}<")) {
                *asked = asked.map(|desired| desired.saturating_sub(1));
            }
        }
    }

    /// Shows a group that cannot launch at the size that was asked of it, and then applies `rewrites`.
    fn rewrite(&self, mut body: String) -> String {
        const FIELD: &str = "<DesiredCapacity>";
        for (group, desired) in
            self.out_of_capacity.iter().filter_map(|(group, desired)| Some((group, desired.as_ref()?)))
        {
            let start = body
                .find(&format!("<AutoScalingGroupName>{group}<"))
                .and_then(|at| Some(at + body[at..].find(FIELD)? + FIELD.len()));
            if let Some((start, length)) = start.and_then(|start| Some((start, body[start..].find('<')?))) {
                body.replace_range(start..start + length, &desired.to_string());
            }
        }
        self.rewrites.iter().fold(body, |body, (from, to)| body.replace(from, to))
    }
}

/// A call in the JSON protocol has its whole body under `Body`.
fn params(headers: &HeaderMap, body: &[u8]) -> Params {
    let target = headers.get("x-amz-target").and_then(|target| target.to_str().ok()?.rsplit('.').next());
    match target {
        Some(action) => {
            [("Action".into(), action.into()), ("Body".into(), String::from_utf8_lossy(body).into())].into()
        }
        None => url::form_urlencoded::parse(body).into_owned().collect(),
    }
}

async fn relay(
    State(shared): State<Arc<Shared>>,
    method: Method,
    uri: Uri,
    mut headers: HeaderMap,
    body: Bytes,
) -> (StatusCode, String) {
    let params = params(&headers, &body);
    let action = params.get("Action").cloned().unwrap_or_default();
    let (fault, mut body) = {
        let mut faults = shared.faults.lock();
        faults.calls.push(params.clone());
        if action == "SetDesiredCapacity" {
            faults.resized_at.push(SystemTime::now());
        }
        let hangs = matches!(faults.always.get(&action), Some(Fault::Hang));
        if !hangs && let Some(answer) = faults.without_capacity(&action, &params) {
            return answer;
        }
        let body = if faults.short_pages && action == "DescribeAutoScalingGroups" {
            String::from_utf8_lossy(&body).replace("MaxRecords=100", "MaxRecords=1").into_bytes()
        } else {
            body.to_vec()
        };
        (faults.next.get_mut(&action).and_then(Vec::pop).or(faults.always.get(&action).cloned()), body)
    };
    let delay = shared.faults.lock().delay;
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    match &fault {
        Some(Fault::Throttle) if action == "CreateFleet" => {
            return ec2_error(StatusCode::SERVICE_UNAVAILABLE, "RequestLimitExceeded");
        }
        Some(Fault::Refuse) => return ec2_error(StatusCode::FORBIDDEN, "UnauthorizedOperation"),
        Some(Fault::Throttle) => return error(StatusCode::BAD_REQUEST, "Throttling"),
        Some(Fault::Hang) => return std::future::pending().await,
        Some(Fault::Answer(xml)) => return (StatusCode::OK, xml.clone()),
        _ => {}
    }
    if action == "CreateFleet" {
        match shared.faults.lock().fleets.judge(&params) {
            Handling::Answer(status, text) => return (status, text),
            Handling::Forward(changed) => body = changed,
        }
    }
    headers.remove("content-length");
    headers.remove("host");
    let is_read = action.starts_with("Describe") || method == Method::GET;
    let (status, text) = if is_read && shared.faults.lock().answers_at_once {
        shared.recall(headers, Read { method, uri: uri.to_string(), body }).await
    } else {
        shared.forward(method, &uri.to_string(), headers, body).await
    };
    if action == "CreateFleet" && status.is_success() {
        shared.faults.lock().fleets.remember(&params, &text);
    }
    if !is_read && !BESIDE_THE_GROUPS.contains(&action.as_str()) {
        shared.faults.lock().note_termination(&params, &text);
        shared.forget();
        shared.writes.notify_one();
    }
    // Every fault but `LoseReply` has returned above.
    if fault.is_some() {
        error(StatusCode::INTERNAL_SERVER_ERROR, "InternalFailure")
    } else {
        (status, shared.faults.lock().rewrite(text))
    }
}

impl Shared {
    async fn forward(
        &self,
        method: Method,
        uri: &str,
        headers: HeaderMap,
        body: Vec<u8>,
    ) -> (StatusCode, String) {
        match http()
            .request(method, format!("{}{uri}", self.upstream))
            .headers(headers)
            .body(body)
            .send()
            .await
        {
            Ok(response) => (response.status(), response.text().await.unwrap_or_default()),
            Err(_) => error(StatusCode::BAD_GATEWAY, "Unavailable"),
        }
    }

    async fn recall(&self, headers: HeaderMap, read: Read) -> (StatusCode, String) {
        let writes = {
            let answers = self.answers.lock();
            if let Some((_, Some(text))) = answers.known.get(&read) {
                return (StatusCode::OK, text.clone());
            }
            answers.writes
        };
        let (status, text) =
            self.forward(read.method.clone(), &read.uri, headers.clone(), read.body.clone()).await;
        let mut answers = self.answers.lock();
        if status.is_success() && answers.writes == writes {
            answers.known.insert(read, (headers, Some(text.clone())));
        }
        (status, text)
    }

    /// Drops what was known of the groups, and asks again so that the next read need not wait.
    fn forget(self: &Arc<Self>) {
        let mut answers = self.answers.lock();
        answers.writes += 1;
        for (read, (headers, answer)) in &mut answers.known {
            if read.body.starts_with(b"Action=DescribeAutoScalingGroups") {
                *answer = None;
                let (shared, headers, read) = (self.clone(), headers.clone(), read.clone());
                tokio::spawn(async move { shared.recall(headers, read).await });
            }
        }
    }
}
