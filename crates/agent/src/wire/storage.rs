//! Claims, volumes, storage classes, and the attachments that nodes have and may have.

use slipway_core::cluster::{
    self as model, AttachLimits, EBS_DRIVER, Name, NodeOperator, NodeRequirement, NodeSelector, NodeTerm,
};

use super::{Interner, Meta, Wire, lenient};

lenient! {
    pub struct Claim {
        metadata: Meta,
        spec: ClaimSpec,
        status: ClaimStatus,
    }

    struct ClaimSpec {
        volume_name: String,
        storage_class_name: Option<String>,
        access_modes: Vec<String>,
    }

    struct ClaimStatus {
        phase: String,
    }

    pub struct Volume {
        metadata: Meta,
        spec: VolumeSpec,
    }

    struct VolumeSpec {
        node_affinity: VolumeAffinity,
        csi: Option<Csi>,
        aws_elastic_block_store: Option<Ebs>,
    }

    struct VolumeAffinity {
        required: Option<NodeSelector>,
    }

    struct Csi {
        driver: String,
        volume_handle: String,
    }

    pub(super) struct Ebs {
        #[serde(rename = "volumeID")]
        volume_id: String,
    }

    pub struct StorageClass {
        metadata: Meta,
        provisioner: String,
        volume_binding_mode: String,
        allowed_topologies: Vec<TopologyTerm>,
    }

    struct TopologyTerm {
        match_label_expressions: Vec<TopologyRequirement>,
    }

    struct TopologyRequirement {
        key: String,
        values: Vec<String>,
    }

    pub struct CsiNode {
        metadata: Meta,
        spec: CsiNodeSpec,
    }

    struct CsiNodeSpec {
        drivers: Option<Vec<Driver>>,
    }

    struct Driver {
        name: String,
        allocatable: DriverLimit,
    }

    struct DriverLimit {
        count: Option<u32>,
    }

    pub struct Attachment {
        metadata: Meta,
        spec: AttachmentSpec,
    }

    struct AttachmentSpec {
        node_name: String,
        source: AttachmentSource,
    }

    struct AttachmentSource {
        persistent_volume_name: Option<String>,
    }
}

impl Ebs {
    /// From `vol-…` or `aws://ZONE/vol-…`.
    pub fn handle(&self) -> String {
        self.volume_id.rsplit('/').next().unwrap_or_default().to_owned()
    }
}

macro_rules! wire {
    ($wire:ty => $reduced:ty, |$this:ident| $body:expr) => {
        impl Wire for $wire {
            type Reduced = $reduced;

            fn meta(&self) -> &Meta {
                &self.metadata
            }

            fn reduce(self, _: &mut Interner) -> $reduced {
                let $this = self;
                $body
            }
        }
    };
}

wire!(Claim => model::Claim, |claim| {
    let annotation = |key: &str| claim.metadata.annotations.get(key).map(|value| Name::from(value.as_str()));
    let (is_named, is_complete) = (!claim.spec.volume_name.is_empty(), annotation("pv.kubernetes.io/bind-completed").is_some());
    model::Claim {
        volume: is_named.then(|| claim.spec.volume_name.as_str().into()),
        class: annotation("volume.beta.kubernetes.io/storage-class").or(claim.spec.storage_class_name.as_deref().map(Name::from)),
        selected_node: annotation("volume.kubernetes.io/selected-node"),
        exclusive: claim.spec.access_modes.iter().any(|mode| mode == "ReadWriteOncePod"),
        is_shared: claim.spec.access_modes.iter().any(|mode| mode == "ReadWriteMany" || mode == "ReadOnlyMany"),
        unusable: claim.metadata.deletion_timestamp.is_some() || claim.status.phase == "Lost" || (is_named && !is_complete),
    }
});

wire!(Volume => model::Volume, |volume| {
    let Volume { metadata: Meta { mut labels, .. }, spec } = volume;
    let prefixes = ["topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/"];
    labels.retain(|key, _| prefixes.iter().any(|prefix| matches!(key.strip_prefix(prefix), Some("zone" | "region"))));
    let in_tree = spec.aws_elastic_block_store.map(|ebs| (EBS_DRIVER.to_owned(), ebs.handle()));
    model::Volume {
        node_affinity: spec.node_affinity.required,
        topology: labels,
        attachment: spec.csi.map(|csi| (csi.driver, csi.volume_handle)).or(in_tree),
    }
});

wire!(StorageClass => model::StorageClass, |class| {
    let requirement = |r: TopologyRequirement| NodeRequirement { key: r.key, operator: NodeOperator::In, values: r.values };
    let term = |term: TopologyTerm| NodeTerm {
        match_expressions: term.match_label_expressions.into_iter().map(requirement).collect(),
        match_fields: Vec::new(),
    };
    let terms: Vec<_> = class.allowed_topologies.into_iter().map(term).collect();
    model::StorageClass {
        driver: match class.provisioner.as_str() {
            "kubernetes.io/no-provisioner" => None,
            "kubernetes.io/aws-ebs" => Some(EBS_DRIVER.to_owned()),
            _ => Some(class.provisioner),
        },
        waits_for_consumer: class.volume_binding_mode == "WaitForFirstConsumer",
        allowed_topologies: (!terms.is_empty()).then_some(NodeSelector { node_selector_terms: terms }),
    }
});

wire!(CsiNode => AttachLimits, |node| {
    node.spec.drivers.into_iter().flatten().filter_map(|driver| Some((driver.name, driver.allocatable.count?))).collect()
});

wire!(Attachment => model::Attachment, |attachment| {
    let AttachmentSpec { node_name, source } = attachment.spec;
    model::Attachment { node: node_name.into(), volume: source.persistent_volume_name.map(Name::from) }
});
