//! What surrounds every page: its title, the menu, the choice of cluster and who has signed in.

use slipway_api::json::word;
use slipway_api::pb::{self, fleet_service_server::FleetService};
use tonic::Status;

use super::failure::{Failure, Result};
use super::links;
use super::session::Visitor;

pub const REFRESH_SECONDS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Section {
    Fleet,
    Approvals,
    Revisions,
    Capacity,
    Cost,
    Decisions,
}

impl Section {
    const ALL: [Section; 6] = [
        Section::Fleet,
        Section::Approvals,
        Section::Revisions,
        Section::Capacity,
        Section::Cost,
        Section::Decisions,
    ];

    fn title(self) -> &'static str {
        match self {
            Section::Fleet => "Fleet",
            Section::Approvals => "Approvals",
            Section::Revisions => "Revisions",
            Section::Capacity => "Capacity",
            Section::Cost => "Cost",
            Section::Decisions => "Decisions",
        }
    }

    fn path(self) -> &'static str {
        match self {
            Section::Fleet => "/",
            Section::Approvals => "/approvals",
            Section::Revisions => "/revisions",
            Section::Capacity => "/capacity",
            Section::Cost => "/cost",
            Section::Decisions => "/decisions",
        }
    }

    /// The others show one cluster at a time.
    fn spans_clusters(self) -> bool {
        matches!(self, Section::Fleet | Section::Approvals)
    }
}

pub struct Link {
    pub text: String,
    pub href: String,
    pub is_current: bool,
}

#[derive(Default)]
pub struct Frame {
    pub title: String,
    /// How often the page fetches itself again. Zero for never.
    pub refresh_seconds: u32,
    /// Empty for a page about all clusters.
    pub cluster: String,
    /// Those that the visitor's token reaches.
    pub clusters: Vec<String>,
    pub menu: Vec<Link>,
    pub cluster_menu: Vec<Link>,
    /// The token's name and role. Empty if the server checks no tokens.
    pub user: String,
}

impl Frame {
    pub fn bare(title: &str) -> Frame {
        Frame { title: title.to_owned(), ..Frame::default() }
    }

    /// Fails unless the visitor may read the cluster. With none named, a page about one cluster takes the first.
    pub async fn new(visitor: &Visitor, section: Section, named: &str) -> Result<Frame> {
        let clusters = clusters(visitor).await?;
        let cluster = match named {
            "" if section.spans_clusters() => String::new(),
            "" => clusters.first().cloned().ok_or_else(Failure::no_cluster)?,
            named => visitor.caller.cluster(named)?,
        };
        if !cluster.is_empty() && !clusters.contains(&cluster) {
            let failure = Failure::from(Status::not_found(format!("there is no cluster {cluster}")));
            return Err(failure.advising("The Fleet page lists the clusters."));
        }
        let token = &visitor.caller.token;
        let user = format!("{} ({})", token.name, word("Role", token.role).to_lowercase());
        Ok(Frame {
            title: section.title().to_owned(),
            refresh_seconds: REFRESH_SECONDS,
            menu: menu(section, &cluster),
            cluster_menu: cluster_menu(section, &cluster, &clusters),
            user: if visitor.console.app.checks_tokens { user } else { String::new() },
            cluster,
            clusters,
        })
    }
}

async fn clusters(visitor: &Visitor) -> Result<Vec<String>> {
    let (mut names, mut page_token) = (Vec::new(), String::new());
    loop {
        let request = visitor.request(pb::ListClustersRequest { page_size: u32::MAX, page_token });
        let page = visitor.services().list_clusters(request).await?.into_inner();
        names.extend(page.clusters.into_iter().map(|cluster| cluster.name));
        if page.next_page_token.is_empty() {
            return Ok(names);
        }
        page_token = page.next_page_token;
    }
}

fn menu(current: Section, cluster: &str) -> Vec<Link> {
    let link = |section: Section| Link {
        text: section.title().to_owned(),
        href: links::in_cluster(section.path(), if section.spans_clusters() { "" } else { cluster }),
        is_current: section == current,
    };
    Section::ALL.map(link).into()
}

fn cluster_menu(section: Section, current: &str, clusters: &[String]) -> Vec<Link> {
    let link = |text: &str, cluster: &str| Link {
        text: text.to_owned(),
        href: links::in_cluster(section.path(), cluster),
        is_current: cluster == current,
    };
    let mut menu = match section {
        Section::Fleet => return Vec::new(),
        Section::Approvals => vec![link("All clusters", "")],
        Section::Revisions | Section::Capacity | Section::Cost | Section::Decisions => Vec::new(),
    };
    menu.extend(clusters.iter().map(|cluster| link(cluster, cluster)));
    menu
}
