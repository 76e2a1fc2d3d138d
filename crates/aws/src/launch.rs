//! What a group would launch now.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_sdk_autoscaling::types::{AutoScalingGroup, LaunchTemplateSpecification};
use aws_sdk_ec2::types::{MarketType, ResponseLaunchTemplateData};
use parking_lot::Mutex;
use slipway_core::cloud::{Blueprint, CloudError, InstanceType, Launch, Market, Mix};
use slipway_core::cluster::EFA;
use slipway_core::text::digest;

use crate::cache::{Cache, Signs};
use crate::images::{Disks, Family, Images};
use crate::instance_types::{InstanceTypes, requirements_request};
use crate::managed::ManagedGroups;
use crate::parameters::Parameters;
use crate::{failure, groups};

/// EC2 allows a burst of 100 calls to describe things, and then 20 a second, which others need too.
const BURST: u32 = 100;
const PACE: Duration = Duration::from_millis(100);
const LOOKUP_LIMIT: Duration = Duration::from_secs(12);

#[derive(Clone, Default)]
pub struct Resolved {
    pub launch: Arc<Launch>,
    /// The launch template versions that `$Latest` and `$Default` stood for.
    pub versions: Vec<i64>,
    /// The ids of its launch templates, or the name of its launch configuration.
    pub origins: Vec<String>,
    /// It is a managed group, and EKS has yet to answer.
    pub lacks_eks: bool,
    /// `None` if it has a launch configuration.
    pub base: Option<Base>,
}

/// What the group's main launch template makes of a machine of any type.
#[derive(Clone)]
pub struct Base {
    /// Of its image.
    pub architecture: String,
    setup: Setup,
    family: Family,
}

impl Base {
    pub fn apply(&self, machine: &mut InstanceType) {
        self.setup.apply(machine, self.family);
    }
}

pub type Resolution = Result<Resolved, String>;

pub struct Resolver {
    autoscaling: aws_sdk_autoscaling::Client,
    ec2: aws_sdk_ec2::Client,
    managed: ManagedGroups,
    instance_types: InstanceTypes,
    images: Images,
    parameters: Parameters,
    region: String,
    cache: Mutex<Cache>,
    /// Two updates at once would each look up the same groups, and double the rate of calls.
    updating: tokio::sync::Mutex<()>,
}

/// What is gathered on the way to a [`Launch`].
#[derive(Default)]
struct Draft {
    choices: Vec<Choice>,
    versions: Vec<i64>,
    /// All that identifies the templates or the launch configuration.
    sources: Vec<String>,
    origins: Vec<String>,
    /// As they are written, SSM parameters and all.
    images: BTreeSet<String>,
    /// `None` for a launch configuration.
    main_template: Option<MainTemplate>,
}

/// The group's own launch template, as opposed to those of its overrides. It is the first to be read.
struct MainTemplate {
    setup: Setup,
    instance_type: Option<String>,
}

/// One instance type that the group may launch.
struct Choice {
    instance_type: String,
    weight: Option<u32>,
    setup: Setup,
    has_own_template: bool,
}

/// What a launch template or configuration does to a machine.
#[derive(Clone, Default)]
struct Setup {
    image: Option<String>,
    disks: Disks,
    enabled_vcpus: Option<i64>,
    efa_interfaces: i64,
    is_spot: bool,
}

impl Setup {
    fn of(data: &ResponseLaunchTemplateData) -> Setup {
        let disks = data.block_device_mappings().iter();
        let cpus = data.cpu_options();
        let interfaces = data.network_interfaces().iter().filter_map(|interface| interface.interface_type());
        Setup {
            image: data.image_id.clone(),
            disks: disks
                .filter_map(|disk| Some((disk.device_name.clone()?, disk.ebs()?.volume_size())))
                .collect(),
            enabled_vcpus: cpus
                .and_then(|cpus| Some(i64::from(cpus.core_count()?) * i64::from(cpus.threads_per_core()?))),
            efa_interfaces: interfaces.filter(|kind| kind.starts_with("efa")).count() as i64,
            is_spot: data.instance_market_options().and_then(|options| options.market_type())
                == Some(&MarketType::Spot),
        }
    }

    fn apply(&self, machine: &mut InstanceType, family: Family) {
        machine.enabled_vcpus = self.enabled_vcpus.filter(|vcpus| (1..machine.vcpus).contains(vcpus));
        if self.efa_interfaces > 0 {
            machine.devices.insert(EFA.to_owned(), self.efa_interfaces);
        }
        machine.volume_limit =
            machine.volume_limit.map(|limit| limit.saturating_sub(family.extra_disks(&self.disks)));
        family.apply(machine);
    }
}

fn refused(message: impl Into<String>) -> CloudError {
    CloudError::Refused(message.into())
}

fn mix(group: &AutoScalingGroup) -> Option<Mix> {
    let shares = group.mixed_instances_policy()?.instances_distribution();
    let base = shares.and_then(|shares| shares.on_demand_base_capacity()).unwrap_or(0);
    let percent = shares.and_then(|shares| shares.on_demand_percentage_above_base_capacity()).unwrap_or(100);
    Some(Mix::new(base.max(0).unsigned_abs(), percent.clamp(0, 100).unsigned_abs()))
}

fn market(group: &AutoScalingGroup, draft: &Draft) -> Option<Market> {
    match mix(group) {
        None if draft.choices.iter().any(|choice| choice.setup.is_spot) => Some(Market::Spot),
        None | Some(Mix { on_demand_percent: 100, .. }) => Some(Market::OnDemand),
        Some(Mix { on_demand_percent: 0, on_demand_base: 0, .. }) => Some(Market::Spot),
        Some(_) => None,
    }
}

fn blueprint(group: &AutoScalingGroup, draft: &Draft) -> Option<Blueprint> {
    let (id, version) = (draft.origins.first()?, draft.versions.first()?);
    let mut blueprint = Blueprint::new(id.clone(), *version, groups::subnets(group));
    blueprint.tags = groups::instance_tags(group);
    Some(blueprint)
}

/// `types` are in the order of the draft's choices.
fn base(draft: &Draft, types: &[InstanceType], family: Family) -> Option<Base> {
    let MainTemplate { setup, instance_type: named } = draft.main_template.as_ref()?;
    let on_base = draft.choices.iter().zip(types).filter(|(choice, _)| !choice.has_own_template);
    // The type that the template itself names is preferred, since `false` sorts first.
    let (_, machine) = on_base.min_by_key(|(choice, _)| Some(&choice.instance_type) != named.as_ref())?;
    Some(Base { architecture: machine.architecture.clone(), setup: setup.clone(), family })
}

impl Resolver {
    pub fn new(config: &aws_config::SdkConfig, region: String, turn: Duration) -> Resolver {
        let ec2 = aws_sdk_ec2::Client::new(config);
        Resolver {
            autoscaling: aws_sdk_autoscaling::Client::new(config),
            instance_types: InstanceTypes::new(ec2.clone()),
            images: Images::new(ec2.clone()),
            ec2,
            parameters: Parameters::new(config),
            managed: ManagedGroups::new(config),
            region,
            cache: Mutex::new(Cache::new(turn, Instant::now())),
            updating: tokio::sync::Mutex::default(),
        }
    }

    pub fn last(&self, group: &str) -> Option<Resolution> {
        self.cache.lock().get(group)
    }

    /// Looks up the groups that are due, side by side. Afterwards `last` has an answer for each.
    pub async fn update(&self, groups: &[AutoScalingGroup]) {
        let _alone = self.updating.lock().await;
        self.images.forget_undescribed();
        let all: Vec<Signs> = groups.iter().map(Signs::of).collect();
        let due = self.cache.lock().due(&all, Instant::now());
        let mut lookups = Vec::new();
        let due_groups = groups.iter().zip(all).filter(|(_, signs)| due.contains(&signs.name));
        for (place, (group, signs)) in (0..).zip(due_groups) {
            let delay = PACE * u32::saturating_sub(place, BURST);
            lookups.push(self.update_one(group, signs, delay));
        }
        futures::future::join_all(lookups).await;
    }

    async fn update_one(&self, group: &AutoScalingGroup, signs: Signs, delay: Duration) {
        tokio::time::sleep(delay).await;
        let silent = || format!("AWS did not say within {}s what it launches", LOOKUP_LIMIT.as_secs());
        let found = tokio::time::timeout(LOOKUP_LIMIT, self.look_up(group)).await;
        let found = found.unwrap_or_else(|_| Err(CloudError::Unknown(silent())));
        self.cache.lock().record(signs, found, Instant::now());
    }

    async fn read_source(&self, group: &AutoScalingGroup) -> Result<Draft, CloudError> {
        let mut draft = Draft::default();
        let mixed = group.mixed_instances_policy().and_then(|policy| policy.launch_template());
        let template =
            mixed.and_then(|mixed| mixed.launch_template_specification()).or(group.launch_template());
        match (template, group.launch_configuration_name()) {
            (Some(template), _) => {
                self.read_templates(template, mixed.map_or(&[], |mixed| mixed.overrides()), &mut draft)
                    .await?
            }
            (None, Some(configuration)) => self.read_configuration(configuration, &mut draft).await?,
            (None, None) => return Err(refused("the group has no launch template or launch configuration")),
        }
        Ok(draft)
    }

    async fn look_up(&self, group: &AutoScalingGroup) -> Result<Resolved, CloudError> {
        let (mut draft, managed) = futures::try_join!(self.read_source(group), self.managed.read(group))?;
        draft.choices.sort_by(|a, b| (&a.instance_type, a.weight).cmp(&(&b.instance_type, b.weight)));
        draft.choices.dedup_by(|a, b| (&a.instance_type, a.weight) == (&b.instance_type, b.weight));
        let Some(first) = draft.choices.first() else {
            return Err(refused(
                "its launch template names no instance type, or requirements that none meets",
            ));
        };
        let family = async {
            match (managed.family(), &first.setup.image) {
                (Some(family), _) => Ok(family),
                (None, Some(image)) => self.images.family(image).await,
                (None, None) => Ok(Family::Linux),
            }
        };
        let names: Vec<String> = draft.choices.iter().map(|choice| choice.instance_type.clone()).collect();
        let (mut types, family) = futures::try_join!(self.instance_types.get(&names), family)?;
        for (machine, choice) in types.iter_mut().zip(&draft.choices) {
            machine.weight = match group.desired_capacity_type() {
                Some("vcpu") => machine.vcpus.try_into().ok(),
                Some("memory-mib") => machine.memory_mib.try_into().ok(),
                _ => choice.weight,
            }
            .unwrap_or(1);
            choice.setup.apply(machine, family);
        }
        let disks = draft.choices.iter().filter_map(|choice| family.pod_disk_gib(&choice.setup.disks));
        let mut launch = Launch {
            fingerprint: digest(draft.sources.iter().chain(&names), 16),
            region: self.region.clone(),
            types,
            disk_bytes: disks.min().or(managed.disk_gib()).map(|gib| i64::from(gib) << 30),
            market: market(group, &draft),
            template: digest(BTreeSet::from_iter(&draft.sources), 8),
            blueprint: blueprint(group, &draft),
            ..Launch::default()
        };
        if launch.market.is_none() {
            launch.mix = mix(group);
        }
        self.parameters.add_to(&mut launch, &draft.images).await;
        family.add_to(&mut launch);
        managed.add_to(&mut launch);
        Ok(Resolved {
            base: base(&draft, &launch.types, family),
            launch: Arc::new(launch),
            versions: draft.versions,
            origins: draft.origins,
            lacks_eks: managed.is_unread,
        })
    }

    async fn template(
        &self,
        named: &LaunchTemplateSpecification,
        draft: &mut Draft,
    ) -> Result<ResponseLaunchTemplateData, CloudError> {
        let request = self
            .ec2
            .describe_launch_template_versions()
            .versions(named.version().filter(|version| !version.is_empty()).unwrap_or("$Default"));
        let request = match named.launch_template_id().filter(|id| !id.is_empty()) {
            Some(id) => request.launch_template_id(id),
            None => request.set_launch_template_name(named.launch_template_name.clone()),
        };
        let mut versions = request
            .clone()
            .send()
            .await
            .map_err(failure("DescribeLaunchTemplateVersions"))?
            .launch_template_versions
            .unwrap_or_default();
        // Resolving an SSM parameter needs a further permission, so it is asked for only where the image matters.
        let data = versions.first().and_then(|version| version.launch_template_data());
        draft.images.extend(data.and_then(|data| data.image_id.clone()));
        if data.is_some_and(|data| {
            data.instance_type().is_none()
                && data.image_id().is_some_and(|image| image.starts_with("resolve:"))
        }) {
            versions = request
                .resolve_alias(true)
                .send()
                .await
                .ok()
                .and_then(|resolved| resolved.launch_template_versions)
                .unwrap_or(versions);
        }
        let version =
            versions.into_iter().next().ok_or_else(|| refused("its launch template has no such version"))?;
        draft.versions.extend(version.version_number());
        draft.origins.extend(version.launch_template_id.clone());
        draft.sources.push(format!(
            "{}/{}",
            version.launch_template_id().unwrap_or_default(),
            version.version_number().unwrap_or(0)
        ));
        version.launch_template_data.ok_or_else(|| refused("its launch template is empty"))
    }

    async fn read_templates(
        &self,
        base: &LaunchTemplateSpecification,
        overrides: &[aws_sdk_autoscaling::types::LaunchTemplateOverrides],
        draft: &mut Draft,
    ) -> Result<(), CloudError> {
        let base = self.template(base, draft).await?;
        let instance_type = base.instance_type().map(ToString::to_string);
        draft.main_template = Some(MainTemplate { setup: Setup::of(&base), instance_type });
        let none = [aws_sdk_autoscaling::types::LaunchTemplateOverrides::builder().build()];
        for given in if overrides.is_empty() { &none } else { overrides } {
            let data = match given.launch_template_specification() {
                Some(own) => &self.template(own, draft).await?,
                None => &base,
            };
            let names =
                match (given.instance_type(), given.instance_requirements(), data.instance_requirements()) {
                    (Some(name), ..) => vec![name.to_owned()],
                    (None, Some(requirements), _) => {
                        self.instance_types
                            .matching(requirements_request!(requirements), data.image_id())
                            .await?
                    }
                    (None, None, Some(requirements)) => {
                        self.instance_types
                            .matching(requirements_request!(requirements), data.image_id())
                            .await?
                    }
                    (None, None, None) => {
                        data.instance_type().iter().map(|name| name.as_str().to_owned()).collect()
                    }
                };
            let weight = given.weighted_capacity().and_then(|weight| weight.parse().ok());
            let has_own_template = given.launch_template_specification().is_some();
            let choice =
                |instance_type| Choice { instance_type, weight, setup: Setup::of(data), has_own_template };
            draft.choices.extend(names.into_iter().map(choice));
        }
        Ok(())
    }

    async fn read_configuration(&self, name: &str, draft: &mut Draft) -> Result<(), CloudError> {
        let pages = self
            .autoscaling
            .describe_launch_configurations()
            .launch_configuration_names(name)
            .into_paginator()
            .items()
            .send();
        let found = pages.try_collect().await.map_err(failure("DescribeLaunchConfigurations"))?;
        let found = found
            .first()
            .ok_or_else(|| refused(format!("the launch configuration {name} does not exist")))?;
        draft.sources.push(name.to_owned());
        draft.origins.push(name.to_owned());
        let disks = found.block_device_mappings().iter();
        let setup = Setup {
            image: found.image_id.clone(),
            disks: disks
                .filter_map(|disk| Some((disk.device_name.clone()?, disk.ebs()?.volume_size())))
                .collect(),
            is_spot: found.spot_price().is_some_and(|price| !price.is_empty()),
            ..Setup::default()
        };
        if let Some(instance_type) = found.instance_type.clone() {
            draft.choices.push(Choice { instance_type, weight: None, setup, has_own_template: false });
        }
        Ok(())
    }
}
