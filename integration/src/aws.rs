//! AWS, played by the mock server moto, with the calls by which tests set it up and read it.

use std::sync::Arc;

use aws_sdk_autoscaling::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_autoscaling::operation::create_auto_scaling_group::builders::CreateAutoScalingGroupFluentBuilder as NewGroup;
use aws_sdk_autoscaling::types::{AutoScalingGroup, LaunchTemplateSpecification, Tag};
use aws_sdk_ec2::types::RequestLaunchTemplateData;
use reqwest::RequestBuilder;
use serde_json::Value as Json;
use tokio::sync::Notify;

use crate::fault_proxy::FaultProxy;
use crate::host::{Host, Process, block_on, fetch, free_port, http, tool};

pub const REGION: &str = "us-east-1";
pub const ZONE: &str = "us-east-1a";
/// One of the images that moto knows.
pub const IMAGE: &str = "ami-12c6146b";

pub struct Aws {
    pub proxy: FaultProxy,
    /// These three go straight to moto, past the proxy.
    pub autoscaling: aws_sdk_autoscaling::Client,
    pub ec2: aws_sdk_ec2::Client,
    pub eks: aws_sdk_eks::Client,
    pub(crate) writes: Arc<Notify>,
    url: String,
    process: Process,
}

pub fn tag(key: &str, value: &str) -> Tag {
    Tag::builder().key(key).value(value).build()
}

impl Aws {
    /// Returns without waiting for moto.
    pub fn launch(host: &Host) -> Aws {
        let port = free_port().to_string();
        let process =
            host.spawn("moto", host.command(tool("moto_server")).args(["-H", "127.0.0.1", "-p", &port]));
        let url = format!("http://127.0.0.1:{port}");
        // Built from nothing but these values, so that no provider chain, profile or metadata service is asked.
        macro_rules! client {
            ($sdk:ident) => {{
                let config = $sdk::Config::builder()
                    .behavior_version(BehaviorVersion::latest())
                    .region(Region::new(REGION))
                    .endpoint_url(&url);
                $sdk::Client::from_conf(
                    config
                        .credentials_provider(Credentials::new("test", "test", None, None, "sandbox"))
                        .build(),
                )
            }};
        }
        let writes = Arc::<Notify>::default();
        let (autoscaling, ec2, eks) =
            (client!(aws_sdk_autoscaling), client!(aws_sdk_ec2), client!(aws_sdk_eks));
        Aws { proxy: FaultProxy::start(&url, writes.clone()), autoscaling, ec2, eks, writes, url, process }
    }

    pub fn await_ready(&self) {
        self.process.await_ready(|| fetch(&format!("{}/moto-api/", self.url)).is_some());
    }

    /// For the services that only a few tests call, and for which the sandbox builds no SDK. moto tells the
    /// service from the scope of the signature, and checks nothing else of it.
    fn post(&self, service: &str, complete: impl FnOnce(RequestBuilder) -> RequestBuilder) -> String {
        let scope =
            format!("AWS4-HMAC-SHA256 Credential=test/20000101/{REGION}/{service}/aws4_request, Signature=0");
        let response =
            block_on(complete(http().post(&self.url).header("authorization", scope)).send()).unwrap();
        let (status, text) = (response.status(), block_on(response.text()).unwrap());
        assert!(status.is_success(), "{service}: {text}");
        text
    }

    /// In AWS's query protocol.
    pub fn query(&self, service: &str, params: &[(&str, &str)]) -> String {
        let body = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(params).finish();
        self.post(service, |request| {
            request.header("content-type", "application/x-www-form-urlencoded").body(body)
        })
    }

    /// In AWS's JSON protocol.
    pub fn call(&self, service: &str, target: &str, body: Json) -> Json {
        let text = self.post(service, |request| {
            let request = request.header("content-type", "application/x-amz-json-1.0");
            request.header("x-amz-target", target).body(body.to_string())
        });
        serde_json::from_str(&text).unwrap()
    }

    /// Gives the group's launch template a new latest version.
    pub fn revise_template(&self, name: &str, data: RequestLaunchTemplateData) {
        let request = self.ec2.create_launch_template_version().launch_template_name(name);
        block_on(request.launch_template_data(data).send()).unwrap();
    }

    pub fn template_data(instance_type: &str) -> RequestLaunchTemplateData {
        RequestLaunchTemplateData::builder().image_id(IMAGE).instance_type(instance_type.into()).build()
    }

    /// Makes a launch template, and returns a reference to its latest version.
    pub fn launch_template(&self, name: &str, instance_type: &str) -> LaunchTemplateSpecification {
        block_on(
            self.ec2
                .create_launch_template()
                .launch_template_name(name)
                .launch_template_data(Aws::template_data(instance_type))
                .send(),
        )
        .unwrap();
        LaunchTemplateSpecification::builder().launch_template_name(name).version("$Latest").build()
    }

    /// An empty group in one zone, which `configure` must tell what to launch.
    pub fn custom_group(&self, name: &str, configure: impl FnOnce(NewGroup) -> NewGroup) {
        let group = self
            .autoscaling
            .create_auto_scaling_group()
            .auto_scaling_group_name(name)
            .min_size(0)
            .max_size(100)
            .desired_capacity(0);
        block_on(configure(group.availability_zones(ZONE)).send()).unwrap();
        self.writes.notify_one();
    }

    pub fn create_group(&self, name: &str, instance_type: &str) {
        self.custom_group(name, |group| group.launch_template(self.launch_template(name, instance_type)));
    }

    /// Such as a fleet needs: with a subnet, scale-in protection, and a tag for its instances.
    pub fn create_group_in_subnet(&self, name: &str, instance_type: &str) {
        let subnets = block_on(self.ec2.describe_subnets().send()).unwrap();
        let subnet =
            subnets.subnets().iter().find(|subnet| subnet.availability_zone() == Some(ZONE)).unwrap();
        self.custom_group(name, |group| {
            group
                .launch_template(self.launch_template(name, instance_type))
                .new_instances_protected_from_scale_in(true)
                .set_vpc_zone_identifier(subnet.subnet_id.clone())
                .tags(Tag::builder().key("team").value(name).propagate_at_launch(true).build())
                .tags(Tag::builder().key("private").value(name).propagate_at_launch(false).build())
        });
    }

    /// Whether or not they are in a group.
    pub fn running_instances(&self) -> Vec<aws_sdk_ec2::types::Instance> {
        let reservations =
            block_on(self.ec2.describe_instances().send()).unwrap().reservations.unwrap_or_default();
        let mut instances: Vec<_> =
            reservations.into_iter().flat_map(|it| it.instances.unwrap_or_default()).collect();
        instances.retain(|instance| {
            instance.state().and_then(|state| state.name()).is_some_and(|it| it.as_str() == "running")
        });
        instances
    }

    /// Each is an EKS managed node group with an Auto Scaling group of the same name.
    pub fn create_managed_groups(&self, names: &[String], instance_type: &str) {
        let (cluster, role) = ("sandbox", "arn:aws:iam::123456789012:role/nodes");
        let vpc = aws_sdk_eks::types::VpcConfigRequest::builder().build();
        block_on(self.eks.create_cluster().name(cluster).role_arn(role).resources_vpc_config(vpc).send())
            .unwrap();
        for name in names {
            let managed = self.eks.create_nodegroup().cluster_name(cluster).nodegroup_name(name);
            block_on(managed.node_role(role).subnets("private").send()).unwrap();
            self.custom_group(name, |group| {
                group
                    .launch_template(self.launch_template(name, instance_type))
                    .tags(tag("eks:cluster-name", cluster))
                    .tags(tag("eks:nodegroup-name", name))
            });
        }
    }

    pub fn groups(&self) -> Vec<AutoScalingGroup> {
        block_on(self.autoscaling.describe_auto_scaling_groups().send())
            .unwrap()
            .auto_scaling_groups()
            .to_vec()
    }

    pub fn group(&self, name: &str) -> AutoScalingGroup {
        block_on(self.autoscaling.describe_auto_scaling_groups().auto_scaling_group_names(name).send())
            .unwrap()
            .auto_scaling_groups()[0]
            .clone()
    }

    pub fn desired(&self, group: &str) -> i32 {
        self.group(group).desired_capacity().unwrap()
    }

    pub fn instances(&self, group: &str) -> Vec<String> {
        self.group(group)
            .instances()
            .iter()
            .map(|instance| instance.instance_id().unwrap().to_owned())
            .collect()
    }

    /// As somebody other than Slipway would.
    pub fn set_desired(&self, group: &str, desired: i32) {
        block_on(
            self.autoscaling
                .set_desired_capacity()
                .auto_scaling_group_name(group)
                .desired_capacity(desired)
                .send(),
        )
        .unwrap();
        self.writes.notify_one();
    }

    /// Ends a shortage: the group launches what it has been asked for meanwhile.
    pub fn restore_capacity(&self, group: &str) {
        loop {
            let asked = self.proxy.faults.lock().out_of_capacity[group];
            if let Some(desired) = asked {
                self.set_desired(group, desired.cast_signed());
            }
            // The autoscaler may have asked for another size since the read above.
            let short = &mut self.proxy.faults.lock().out_of_capacity;
            if short[group] == asked {
                short.remove(group);
                return;
            }
        }
    }

    pub fn instance_state(&self, id: &str) -> String {
        let found = block_on(self.ec2.describe_instances().instance_ids(id).send()).unwrap();
        found.reservations()[0].instances()[0]
            .state()
            .and_then(|state| state.name())
            .unwrap()
            .as_str()
            .to_owned()
    }
}
