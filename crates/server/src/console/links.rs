//! The console's addresses. Every value goes into the query, encoded, so no name can change where a link leads.

use slipway_core::notify::Event;
use slipway_core::spec::EventType;
use url::{Position, Url, form_urlencoded};

/// Empty values are left out. `path` may have a query already.
pub fn to(path: &str, values: &[(&str, &str)]) -> String {
    let given = values.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    let joint = if path.contains('?') { '&' } else { '?' };
    if query.is_empty() { path.to_owned() } else { format!("{path}{joint}{query}") }
}

/// `None` on the last page of a list.
pub fn next_page(path: &str, filter: &[(&str, &str)], page_token: &str) -> Option<String> {
    (!page_token.is_empty()).then(|| to(&to(path, filter), &[("page", page_token)]))
}

pub fn in_cluster(path: &str, cluster: &str) -> String {
    to(path, &[("cluster", cluster)])
}

pub fn revision(cluster: &str, id: &str) -> String {
    to("/revision", &[("cluster", cluster), ("id", id)])
}

pub fn node(cluster: &str, name: &str) -> String {
    to("/node", &[("cluster", cluster), ("name", name)])
}

pub fn nodes(cluster: &str, find: &str) -> String {
    to("/capacity", &[("cluster", cluster), ("find", find)])
}

pub fn group(cluster: &str, name: &str) -> String {
    to("/capacity", &[("cluster", cluster), ("group", name)])
}

pub fn trace(cluster: &str, id: &str) -> String {
    to("/decisions", &[("cluster", cluster), ("trace", id)])
}

/// The page that says most about the subject of a decision or an alert, if there is one.
pub fn of_subject(cluster: &str, subject: &str) -> Option<String> {
    Some(match subject.split_once('/')? {
        ("revision", id) => revision(cluster, id),
        ("node", name) => node(cluster, name),
        ("nodegroup", name) => group(cluster, name),
        ("pod", _) => in_cluster("/capacity", cluster),
        ("workload", name) => {
            let (namespace, workload) = name.split_once('/')?;
            to("/revisions", &[("cluster", cluster), ("namespace", namespace), ("workload", workload)])
        }
        (kind @ ("gate" | "check" | "canary" | "notifier"), name) => {
            to("/changes", &[("cluster", cluster), ("kind", kind), ("name", name)])
        }
        _ => return None,
    })
}

pub fn of_event(event: &Event) -> String {
    let cluster = event.data.cluster.as_str();
    match &event.data.workload {
        Some(about) if event.kind == EventType::ApprovalNeeded => {
            to("/approvals", &[("cluster", cluster), ("revision", &about.revision)])
        }
        Some(about) => revision(cluster, &about.revision),
        None => "/".to_owned(),
    }
}

/// An address from a form or a query as a browser would read it, if that is within the console. Otherwise the Fleet page.
pub fn within_console(address: &str) -> String {
    const ROOT: &str = "http://console.invalid/";
    match Url::parse(ROOT).and_then(|root| root.join(address)) {
        // A path that begins with two slashes would name a host.
        Ok(url) if url.as_str().starts_with(ROOT) && !url.path().starts_with("//") => {
            url[Position::BeforePath..Position::AfterQuery].to_owned()
        }
        _ => "/".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_address_leads_out_of_the_console() {
        for outside in [
            "//a.example",
            "/\\a.example",
            "https://a.example",
            "/\t/a.example",
            "/.//a.example",
            "javascript:x",
            "",
        ] {
            assert_eq!(within_console(outside), "/", "{outside:?}");
        }
        assert_eq!(within_console("/cost?cluster=é\r\n&days=1"), "/cost?cluster=%C3%A9&days=1");
    }

    #[test]
    fn a_name_cannot_add_to_a_link() {
        assert_eq!(node("a", "x&cluster=b#"), "/node?cluster=a&name=x%26cluster%3Db%23");
    }
}
