//! What a pod and its owners say of its revision and its checks.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::MAX_NAMED_CHECKS;
use super::custom_owner::{self, UnreadOwner};
use super::identity::{Identity, tidy};
use super::image::{Image, is_same_image};
use super::owner::{ANY_JOB, ANY_POD};
use crate::annotations::DEPLOYMENT_REVISION;
use crate::cluster::{Cluster, Container, Controller, Name, OwnerRef, Pod, Template, Workload};
use crate::schema::Labels;
use crate::text::printable;
use crate::time::Timestamp;

const WORKLOAD_KEYS: [&str; 3] = ["slipway.dev/workload", "keptn.sh/workload", "app.kubernetes.io/name"];
const VERSION_KEYS: [&str; 3] = ["slipway.dev/version", "keptn.sh/version", "app.kubernetes.io/version"];
const CONTAINER_KEY: &str = "keptn.sh/container";
const CHECKS_KEY: &str = "slipway.dev/checks";
const KEPTN_CHECK_KEYS: [&str; 2] = ["keptn.sh/pre-deployment-tasks", "keptn.sh/pre-deployment-evaluations"];
const POST_CHECKS_KEY: &str = "slipway.dev/post-checks";
const KEPTN_POST_CHECK_KEYS: [&str; 2] =
    ["keptn.sh/post-deployment-tasks", "keptn.sh/post-deployment-evaluations"];
const APP_KEYS: [&str; 3] = ["slipway.dev/app", "keptn.sh/app", "app.kubernetes.io/part-of"];
const APP_VERSION_KEY: &str = "slipway.dev/app-version";
const HOOK_KEYS: [&str; 2] = ["helm.sh/hook", "argocd.argoproj.io/hook"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lineage {
    pub identity: Identity,
    /// The checks that are named by annotation, each with whether the pod itself names it.
    pub checks: BTreeMap<String, bool>,
    /// The further checks that custom resources among its owners name.
    pub custom_owner_checks: BTreeSet<String>,
    /// A custom resource whose checks are not known.
    pub unread_owner: Option<UnreadOwner>,
    /// The key of its [`super::Owner`] record.
    pub owner: String,
    pub top_owner: Option<Arc<OwnerRef>>,
    /// The UID of its immediate owner, if that is one that replaces its pods.
    pub controller: Option<Name>,
    /// When the pod's immediate owner was made, if it is one of Kubernetes' own.
    pub owner_created: Option<Timestamp>,
    /// The image of the container that `keptn.sh/container` names, else the first.
    pub image: String,
    /// The digest of the template that it was made from.
    pub template: Name,
    /// It is a step of a Helm or Argo CD rollout, and not what is rolled out.
    pub is_hook: bool,
    /// It runs an image that is not its template's.
    pub is_changed_in_place: bool,
    /// The version that it would have without `keptn.sh/container`, where that differs.
    pub first_image_version: Option<String>,
    pub progress_deadline: Option<Duration>,
    /// The names in `checks` are Keptn's, and so belong to the pod's namespace first.
    pub keptn_checks: bool,
    /// The app that it is part of.
    pub keptn_app: Option<String>,
    pub app_version: Option<String>,
    /// The post-checks that are named by annotation.
    pub post_checks: BTreeSet<String>,
    pub traceparent: Option<String>,
    /// The version was read from an owner that has since moved on to another template.
    pub outdated_version: bool,
    /// The version was read from an owner, which may have changed it since the pod was made.
    pub mutable_version: bool,
}

impl Lineage {
    /// Keptn looks for a check in the workload's namespace first, and `slipway import` keeps those apart.
    pub(super) fn local_name(&self, check: &str) -> Option<String> {
        self.keptn_checks.then(|| crate::import::keptn_check_name(&self.identity.namespace, check))
    }

    pub fn app_or_workload(&self) -> &str {
        self.keptn_app.as_deref().unwrap_or(&self.identity.workload)
    }

    pub(super) fn excess_of_checks(&self) -> Option<String> {
        let named = self.checks.len() + self.custom_owner_checks.len() + self.post_checks.len();
        (named > MAX_NAMED_CHECKS)
            .then(|| format!("it names {named} checks, and the limit is {MAX_NAMED_CHECKS}"))
    }

    /// Every check that is named by annotation, as it is written there.
    pub fn named_checks(&self) -> impl Iterator<Item = &String> {
        self.checks.keys().chain(&self.custom_owner_checks)
    }
}

/// An owner that the cache does not hold, or not yet in step with the pod.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("its {0} is not known yet")]
pub struct UnknownOwner(pub String);

/// A pod's two nearest owners. Only Kubernetes' own controllers are among them.
#[derive(Default)]
struct Family<'a> {
    parent: Option<&'a Controller>,
    grandparent: Option<&'a Controller>,
    /// The further of the two, whether or not it is a custom resource.
    top_owner: Option<&'a Arc<OwnerRef>>,
    template: Option<&'a Template>,
    /// The containers that count. Without a template, all do.
    container_names: Option<Vec<&'a str>>,
}

impl<'a> Family<'a> {
    fn of(pod: &'a Pod, cluster: &'a Cluster) -> Result<Family<'a>, UnknownOwner> {
        let Some(owner) = &pod.owner else { return Ok(Family::default()) };
        let Some(parent) = controller_of(owner, cluster)? else {
            return Ok(Family { top_owner: Some(owner), ..Family::default() });
        };
        let mut family = Family::above(parent, owner, cluster)?;
        if matches!(&*owner.kind, "StatefulSet" | "DaemonSet") {
            let pinned = cluster.controller_revision(pod, owner);
            let names = cluster.pinned_containers(pod, owner);
            family.container_names = match (pinned, names) {
                (Some(pinned), _) => Some(pinned.template.containers.iter().map(|c| &*c.name).collect()),
                (None, Some(names)) => Some(names.iter().map(String::as_str).collect()),
                (None, None) => return Err(UnknownOwner("ControllerRevision".into())),
            };
            family.template = pinned.map(|pinned| &pinned.template);
        } else {
            family.container_names = Some(parent.containers.iter().map(String::as_str).collect());
        }
        Ok(family)
    }

    fn above(
        parent: &'a Controller,
        reference: &'a Arc<OwnerRef>,
        cluster: &'a Cluster,
    ) -> Result<Family<'a>, UnknownOwner> {
        let mut family = Family {
            parent: Some(parent),
            top_owner: Some(reference),
            template: parent.workload.as_ref().map(|workload| &workload.template),
            ..Family::default()
        };
        if let Some(owner) = &parent.owner {
            family.top_owner = Some(owner);
            family.grandparent = controller_of(owner, cluster)?;
            if &*owner.kind == "Deployment" && rollout(family.parent) > rollout(family.grandparent) {
                return Err(UnknownOwner(owner.to_string()));
            }
        }
        Ok(family)
    }

    /// The pod's containers that count, with the images that it runs: those may be changed while it is held.
    fn containers<'p>(&self, pod: &'p Pod) -> Vec<&'p Container> {
        let named = |name: &&str| pod.containers.iter().find(|container| container.name == *name);
        match &self.container_names {
            Some(names) => names.iter().filter_map(named).collect(),
            None => pod.containers.iter().collect(),
        }
    }

    /// The current ReplicaSet also keeps the annotations that its Deployment has since dropped. Just after
    /// a rollback it only seems to be current, and its pods still need what it names.
    fn parent_is_current(&self) -> bool {
        rollout(self.parent) == rollout(self.grandparent)
            && self.grandparent.is_some_and(|deployment| !deployment.is_behind)
            && self.parent.is_some_and(|set| set.replicas != Some(0))
    }

    fn has_moved_on_from(&self, pod: &Pod) -> bool {
        let is_left_behind = |set: &Controller| {
            set.current_revision != set.update_revision
                && pod.template_hash() == set.current_revision.as_deref()
        };
        rollout(self.parent) < rollout(self.grandparent) || self.parent.is_some_and(is_left_behind)
    }
}

fn controller_of<'a>(owner: &OwnerRef, cluster: &'a Cluster) -> Result<Option<&'a Controller>, UnknownOwner> {
    match cluster.controllers.get(&owner.uid) {
        Some(controller) => Ok(Some(controller)),
        None if owner.is_watched() => Err(UnknownOwner(owner.to_string())),
        None => Ok(None),
    }
}

/// The number of the rollout that a Deployment, or one of its ReplicaSets, is at.
fn rollout(controller: Option<&Controller>) -> Option<u64> {
    controller?.annotations.get(DEPLOYMENT_REVISION)?.parse().ok()
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Pod,
    /// A ReplicaSet keeps the annotations that its Deployment had when it was the current one.
    ReplicaSet,
    TopOwner,
}

/// Annotations and labels, in the order in which they are looked at.
struct Sources<'a>(Vec<(Origin, &'a Labels)>);

impl<'a> Sources<'a> {
    fn new(pod: &'a Pod, family: &Family<'a>) -> Sources<'a> {
        let mut sources = vec![(Origin::Pod, &*pod.annotations), (Origin::Pod, &*pod.labels)];
        if let Some(set) = family.parent
            && rollout(family.parent).is_some()
        {
            sources.push((Origin::ReplicaSet, &set.annotations));
        }
        if let Some(top) = family.grandparent.or(family.parent) {
            sources.extend([(Origin::TopOwner, &top.annotations), (Origin::TopOwner, &top.labels)]);
        }
        Sources(sources)
    }

    fn find(&self, keys: &[&str]) -> Option<(Origin, &'a str)> {
        keys.iter().find_map(|key| {
            let mut values = self.0.iter().filter_map(|(origin, map)| Some((*origin, map.get(*key)?.trim())));
            values.find(|(_, value)| !value.is_empty())
        })
    }

    fn text(&self, keys: &[&str]) -> Option<&'a str> {
        self.find(keys).map(|(_, value)| value)
    }

    /// Every source adds to a list of checks, so that a pod cannot drop what its owner names.
    fn of_checks(&self, family: &Family<'_>) -> impl Iterator<Item = &(Origin, &'a Labels)> {
        let is_set_current = family.parent_is_current();
        self.0.iter().filter(move |(origin, _)| !(*origin == Origin::ReplicaSet && is_set_current))
    }

    fn checks(&self, family: &Family<'_>) -> BTreeMap<String, bool> {
        let mut checks = BTreeMap::new();
        for (origin, source) in self.of_checks(family) {
            for name in checks_in(source) {
                checks.entry(name).or_insert(*origin == Origin::Pod);
            }
        }
        checks
    }
}

fn checks_in(source: &Labels) -> impl Iterator<Item = String> {
    names_under(source, if source.contains_key(CHECKS_KEY) { &[CHECKS_KEY] } else { &KEPTN_CHECK_KEYS })
}

fn post_checks_in(source: &Labels) -> impl Iterator<Item = String> {
    names_under(
        source,
        if source.contains_key(POST_CHECKS_KEY) { &[POST_CHECKS_KEY] } else { &KEPTN_POST_CHECK_KEYS },
    )
}

fn names_under(source: &Labels, keys: &'static [&'static str]) -> impl Iterator<Item = String> {
    let names = keys.iter().filter_map(|key| source.get(*key)).flat_map(|list| list.split(','));
    names.map(str::trim).filter(|name| !name.is_empty()).map(tidy)
}

pub fn lineage(pod: &Pod, cluster: &Cluster) -> Result<Lineage, UnknownOwner> {
    Ok(describe(pod, &Family::of(pod, cluster)?, cluster))
}

/// The lineage that `pod` will have once `controller`, which need not be in the cluster, has made it.
pub(super) fn future_lineage(
    pod: &Pod,
    controller: &Controller,
    workload: &Workload,
    cluster: &Cluster,
) -> Result<Lineage, UnknownOwner> {
    let family = match &*workload.reference.kind {
        // These make their pods through a ReplicaSet or a Job.
        "Deployment" | "CronJob" => Family {
            grandparent: Some(controller),
            top_owner: Some(&workload.reference),
            template: Some(&workload.template),
            ..Family::default()
        },
        _ => Family::above(controller, &workload.reference, cluster)?,
    };
    Ok(Lineage { outdated_version: false, ..describe(pod, &family, cluster) })
}

fn describe(pod: &Pod, family: &Family<'_>, cluster: &Cluster) -> Lineage {
    let sources = Sources::new(pod, family);
    let top = family.grandparent.or(family.parent);
    let containers = family.containers(pod);
    let first_image = containers.first().map_or("", |container| &container.image);
    let chosen = sources.text(&[CONTAINER_KEY]);
    let main_container = containers.iter().find(|container| Some(&*container.name) == chosen);
    let image = main_container.map_or(first_image, |container| &container.image);

    let declared = sources.find(&VERSION_KEYS);
    let version_by = |image| tidy(declared.map_or_else(|| Image::parse(image).version(), |(_, text)| text));
    let (version, first_image_version) = (version_by(image), version_by(first_image));
    let mutable_version = declared.is_some_and(|(origin, _)| origin == Origin::TopOwner);
    let workload = sources.text(&WORKLOAD_KEYS).or(family.top_owner.map(|owner| &*owner.name));

    let checks = sources.checks(family);
    let custom = custom_owner::read(family.top_owner.map(|owner| &**owner), top, cluster);
    let custom_sources = || custom.found.iter().flat_map(|owner| [&owner.annotations, &owner.labels]);
    let custom_owner_checks = custom_sources().flat_map(checks_in).filter(|name| !checks.contains_key(name));
    let all_sources = || sources.of_checks(family).map(|(_, source)| *source).chain(custom_sources());
    let keptn_checks = [KEPTN_CHECK_KEYS, KEPTN_POST_CHECK_KEYS].iter().any(|keys| {
        sources.find(keys).is_some()
            || custom_sources().any(|source| keys.iter().any(|key| source.contains_key(*key)))
    });
    let post_checks = all_sources().flat_map(post_checks_in).collect();

    let differs = |wanted: &Container| {
        containers
            .iter()
            .any(|found| found.name == wanted.name && !is_same_image(&wanted.image, &found.image))
    };
    Lineage {
        first_image_version: (first_image_version != version).then_some(first_image_version),
        identity: Identity {
            namespace: pod.namespace.to_string(),
            workload: tidy(workload.unwrap_or(&pod.name)),
            version,
            images: containers.iter().map(|container| printable(&container.image)).collect(),
        },
        custom_owner_checks: custom_owner_checks.collect(),
        checks,
        owner: match family.top_owner {
            None => ANY_POD.to_owned(),
            Some(owner) if *owner.kind == *ANY_JOB => ANY_JOB.to_owned(),
            Some(owner) => tidy(&format!("{}/{}", owner.kind, owner.name)),
        },
        top_owner: family.top_owner.cloned(),
        controller: pod.owner.as_ref().filter(|owner| *owner.kind != *ANY_JOB).map(|owner| owner.uid.clone()),
        owner_created: family.parent.map(|parent| parent.created),
        image: printable(image),
        template: match family.template {
            Some(template) => template.digest.clone(),
            None => pod.containers_digest.clone().unwrap_or_default(),
        },
        is_hook: sources.find(&HOOK_KEYS).is_some()
            && family.top_owner.is_none_or(|owner| *owner.kind == *ANY_JOB),
        is_changed_in_place: family.template.is_some_and(|template| template.containers.iter().any(differs)),
        progress_deadline: top.and_then(|top| top.workload.as_ref()?.progress_deadline),
        keptn_checks,
        keptn_app: sources.text(&APP_KEYS).map(tidy),
        app_version: sources.text(&[APP_VERSION_KEY]).map(tidy),
        post_checks,
        traceparent: sources.text(&["slipway.dev/traceparent", "traceparent"]).map(tidy),
        outdated_version: mutable_version && family.has_moved_on_from(pod),
        mutable_version,
        unread_owner: custom.unread,
    }
}
