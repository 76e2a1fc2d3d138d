//! Kubernetes Events. They are a courtesy: when too many wait, new ones are dropped.

use std::convert::Infallible;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::runtime::events::{Event, EventType, Recorder, Reporter};
use slipway_core::cluster::{Node, OwnerRef, Pod};
use slipway_core::text::printable;
use tokio::sync::{Mutex, mpsc};

use crate::Agent;

const MAX_NOTE_BYTES: usize = 1024;

/// The object that an Event is about.
#[derive(Clone)]
pub struct Subject(ObjectReference);

impl Subject {
    pub fn new(
        api_version: &str,
        kind: &str,
        namespace: Option<&str>,
        name: &str,
        uid: Option<&str>,
    ) -> Subject {
        Subject(ObjectReference {
            api_version: Some(api_version.to_owned()),
            kind: Some(kind.to_owned()),
            namespace: namespace.map(str::to_owned),
            name: Some(name.to_owned()),
            uid: uid.map(str::to_owned),
            ..Default::default()
        })
    }

    pub fn pod(pod: &Pod) -> Subject {
        Subject::new("v1", "Pod", Some(&pod.namespace), &pod.name, Some(&pod.uid))
    }

    pub fn owner(namespace: &str, owner: &OwnerRef) -> Subject {
        Subject::new(&owner.api_version, &owner.kind, Some(namespace), &owner.name, Some(&owner.uid))
    }

    pub fn node(node: &Node) -> Subject {
        Subject::new("v1", "Node", None, &node.name, Some(&node.uid))
    }
}

pub struct Queue {
    sender: mpsc::Sender<(Subject, Event)>,
    receiver: Mutex<mpsc::Receiver<(Subject, Event)>>,
}

impl Default for Queue {
    fn default() -> Queue {
        let (sender, receiver) = mpsc::channel(1000);
        Queue { sender, receiver: receiver.into() }
    }
}

impl Queue {
    pub fn push(&self, subject: Subject, is_warning: bool, reason: &str, message: &str) {
        let mut note = printable(message);
        note.truncate(note.floor_char_boundary(MAX_NOTE_BYTES));
        let type_ = if is_warning { EventType::Warning } else { EventType::Normal };
        // The recorder folds Events that differ only in their note, so the action tells those apart.
        let action = format!("{reason}-{}", slipway_core::text::digest([&note], 6));
        let event = Event { type_, reason: reason.to_owned(), note: Some(note), action, secondary: None };
        self.sender.try_send((subject, event)).ok();
    }

    pub async fn deliver(&self, agent: &Agent) -> Infallible {
        let controller = format!("slipway.dev/{}", agent.origin.r#type().name());
        let recorder = Recorder::new(
            agent.kube.client(),
            Reporter { controller, instance: Some(agent.origin.instance.clone()) },
        );
        while let Some((Subject(subject), event)) = self.receiver.lock().await.recv().await {
            if let Err(error) = recorder.publish(&event, &subject).await {
                tracing::debug!("an Event is lost: {error}");
            }
        }
        std::future::pending().await
    }
}
