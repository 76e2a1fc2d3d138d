//! The Canary: a DaemonSet that probes from each node.

use std::time::Duration;

use super::check::{host_and_port, http_url};
use crate::names::{self, Verdict};
use crate::schema::{Given, Labels, above_zero, between, record};
use crate::taint::Toleration;

record! {
    /// Where the canary DaemonSet runs, and what it probes.
    pub struct CanarySpec {
        /// The DaemonSet's namespace. It is made if it is missing, and its pods are never held.
        namespace: String = "slipway-canary" => names::namespace,
        /// The value of the namespace's two node-selector annotations, as `key=value,key=value`.
        namespace_node_selector: String = "''" => selector_list,
        /// An image that holds `slipway`. By default, the agent's own.
        image: Option<String> => image,
        /// Names of pull secrets in the namespace.
        image_pull_secrets: Vec<String> => names::subdomain,
        /// The pods' priority class.
        priority_class_name: Option<String> => names::subdomain,
        /// The nodes to run on.
        node_selector: Given<Labels> = "{kubernetes.io/os: linux}" => names::label_value,
        /// The taints to tolerate.
        tolerations: Given<Vec<Toleration>> = "[{key: node-role.kubernetes.io/infra, operator: Exists}]",
        /// Also run on control-plane nodes whose taints are tolerated.
        include_control_plane: bool = "false",
        /// The port that the pods listen on.
        port: u32 = "8080" => between(1024, 65_535),
        /// What each pod tests from its node.
        targets: Targets,
        /// A URL that reaches the pods through a Service or an ingress.
        url: Option<String> => literal(http_url),
        /// The pause between probes of one node.
        interval: Duration = "10s" => above_zero,
        /// The limit for each target.
        timeout: Duration = "3s" => above_zero,
        /// Failures in a row that make a node unhealthy. One success clears them.
        failure_threshold: u32 = "3" => above_zero,
    }
}

record! {
    pub struct Targets {
        /// Names that must resolve.
        dns: Vec<String> => |name: &str| names::subdomain(&name.trim_end_matches('.').to_ascii_lowercase()),
        /// `host:port` addresses that must accept a connection.
        tcp: Vec<String> => literal(host_and_port),
        /// URLs that must answer with a status below 400.
        http: Vec<String> => literal(http_url),
    }
}

/// A Canary belongs to no revision, so nothing would fill in a check's placeholders.
fn literal(rule: fn(&str) -> Verdict) -> impl Fn(&str) -> Verdict {
    move |text| {
        if text.contains("${") {
            Err("only a Check may hold ${…}; write the value out".into())
        } else {
            rule(text)
        }
    }
}

fn image(text: &str) -> Verdict {
    if text.is_empty() || text.contains(char::is_whitespace) {
        Err("an image's name is one word".into())
    } else {
        Ok(())
    }
}

fn selector_list(text: &str) -> Verdict {
    if text.is_empty() {
        return Ok(());
    }
    for pair in text.split(',') {
        let (key, value) = pair.split_once('=').ok_or("write it like key=value,key=value")?;
        names::label_key(key.trim())?;
        names::label_value(value.trim())?;
    }
    Ok(())
}
