//! What the agents tell people: decisions, with their Events and spans, and alerts.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::cluster::{Name, Node, Pod};
use crate::gate::{Identity, TroubleKind};
use crate::ids::NodeGroupName;
use crate::time::Timestamp;
use crate::trace::Context;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Subject {
    Autoscaler,
    Aws,
    Cluster,
    NodeGroup(NodeGroupName),
    Node(Name),
    Pod {
        namespace: Name,
        name: String,
    },
    Bypass,
    Canary(String),
    Gate(String),
    /// By its id.
    Revision(String),
    Workload {
        namespace: String,
        name: String,
    },
}

impl Subject {
    pub fn group(name: &str) -> Subject {
        Subject::NodeGroup(NodeGroupName::new(name))
    }

    pub fn node(node: &Node) -> Subject {
        Subject::Node(node.name.clone())
    }

    pub fn pod(pod: &Pod) -> Subject {
        Subject::Pod { namespace: pod.namespace.clone(), name: pod.name.clone() }
    }

    pub fn workload(identity: &Identity) -> Subject {
        Subject::Workload { namespace: identity.namespace.clone(), name: identity.workload.clone() }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Subject::Autoscaler => f.write_str("autoscaler"),
            Subject::Aws => f.write_str("aws"),
            Subject::Cluster => f.write_str("cluster"),
            Subject::NodeGroup(name) => write!(f, "nodegroup/{name}"),
            Subject::Node(name) => write!(f, "node/{name}"),
            Subject::Pod { namespace, name } => write!(f, "pod/{namespace}/{name}"),
            Subject::Bypass => f.write_str("bypass"),
            Subject::Canary(name) => write!(f, "canary/{name}"),
            Subject::Gate(name) => write!(f, "gate/{name}"),
            Subject::Revision(id) => write!(f, "revision/{id}"),
            Subject::Workload { namespace, name } => write!(f, "workload/{namespace}/{name}"),
        }
    }
}

impl From<Subject> for String {
    fn from(subject: Subject) -> String {
        subject.to_string()
    }
}

/// Each prints as its name, which users filter decisions and metrics by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    ScaleUp,
    NoScaleUp,
    BackOff,
    Withdraw,
    Boot,
    Keep,
    Retire,
    Reclaim,
    Drain,
    DrainUndone,
    ScaleDown,
    ScaleDownFailed,
    Terminate,
    Agree,
    Disagree,

    Hold,
    Adopt,
    Release,
    Ungate,
    Bind,
    BypassOn,
    BypassOff,
    Trouble(TroubleKind),

    Created,
    Repaired,
    Removed,
    ReplacePod,
    Healthy,
    Unhealthy,
    Proof,
    Prove,

    Mispredict,
    Forget,

    Move,
    MoveDone,
    MoveCalledOff,
    Interrupt,

    Attach,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Action::Trouble(kind) => f.write_str(kind.as_str()),
            named => fmt::Debug::fmt(named, f),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Decision {
    pub subject: Subject,
    pub action: Action,
    pub reason: String,
    pub details: BTreeMap<String, String>,
    pub dry_run: bool,
    /// Every plan may reach it again, so one that only repeats the last can be dropped with its Events.
    pub may_repeat: bool,
    pub span: Option<Span>,
    pub events: Vec<Event>,
}

impl Decision {
    /// What a plan has concluded.
    pub fn conclusion(subject: Subject, action: Action, reason: impl ToString) -> Decision {
        Decision {
            subject,
            action,
            reason: reason.to_string(),
            details: BTreeMap::new(),
            dry_run: false,
            may_repeat: true,
            span: None,
            events: Vec::new(),
        }
    }

    /// What has been done, once.
    pub fn act(subject: Subject, action: Action, reason: impl ToString) -> Decision {
        Decision { may_repeat: false, ..Decision::conclusion(subject, action, reason) }
    }

    pub fn in_dry_run(self, dry_run: bool) -> Decision {
        Decision { dry_run, ..self }
    }
}

/// A step that took time, and ends as its decision is recorded.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Span {
    pub name: &'static str,
    pub context: Context,
    /// The spans that it serves. It is a child of the first, and links to the others.
    pub served: Vec<Context>,
    pub since: Timestamp,
    pub attributes: Vec<(&'static str, String)>,
    pub has_failed: bool,
}

impl Span {
    /// Its ids are derived from `key` and the time, so `key` must tell it from others that begin then.
    pub fn new(name: &'static str, key: &str, served: Vec<Context>, since: Timestamp) -> Span {
        let context = Context::derived(served.first(), &format!("{name} {key} {since}"));
        Span { name, context, served, since, attributes: Vec::new(), has_failed: false }
    }
}

/// A Kubernetes Event.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    pub object: EventObject,
    pub is_warning: bool,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum EventObject {
    Pod(Arc<Pod>),
    Node(Arc<Node>),
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Alert {
    pub subject: Subject,
    pub message: String,
    /// It is only advice, and leaves the cluster in order.
    pub advisory: bool,
}

impl Alert {
    pub fn new(subject: Subject, message: impl ToString) -> Alert {
        Alert { subject, message: message.to_string(), advisory: false }
    }
}
