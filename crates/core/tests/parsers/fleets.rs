//! A NodeGroup's fleet: as it is written, and as it comes from Karpenter and Escalator.

use serde_json::{Value as Json, json};
use slipway_core::import::Imported;
use slipway_core::spec::{Kind, Spec};

use crate::imports::{foreign, imported};
use crate::property::{check, json_mutant};

const KARPENTER: &str = r#"
- apiVersion: karpenter.sh/v1
  kind: NodePool
  metadata: {name: general}
  spec:
    weight: 20
    limits: {cpu: 1000, memory: 4000Gi, nodes: 70}
    template:
      metadata: {labels: {team: shop}}
      spec:
        nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: usual}
        expireAfter: 100h
        taints: [{key: shop, value: "yes", effect: NoSchedule}]
        startupTaints: [{key: cni.example/not-ready, effect: NoExecute}]
        requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [spot, on-demand]}
        - {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m]}
        - {key: karpenter.k8s.aws/instance-generation, operator: Gte, values: ["5"]}
    disruption:
      consolidationPolicy: WhenEmptyOrUnderutilized
      consolidateAfter: 2m
      budgets:
      - {nodes: 20%, reasons: [Empty, Drifted]}
      - {nodes: "0", schedule: "0 9 * * mon-fri", duration: 8h}
- apiVersion: karpenter.k8s.aws/v1
  kind: EC2NodeClass
  metadata: {name: usual}
  spec:
    role: nodes
    amiSelectorTerms: [{alias: al2023@latest}]
    kubelet: {maxPods: 58}
    userData: TOKEN=hush
"#;

fn pool_with(old: &str, new: &str) -> Imported {
    assert!(KARPENTER.contains(old), "{old}");
    imported(&foreign(&KARPENTER.replace(old, new)))
}

fn spec_of(out: &Imported, kind: Kind) -> &Json {
    assert!(out.errors.is_empty(), "{:?}", out.errors);
    &out.objects.iter().find(|object| object.key.kind == kind).unwrap().json
}

#[test]
fn a_fleet_that_cannot_mean_anything_is_refused_with_its_cause() {
    let cpu = "key: karpenter.k8s.aws/instance-cpu";
    let market = "key: karpenter.sh/capacity-type, operator: In";
    for (fields, cause) in [
        (
            "fleet: {requirements: [{key: instance-family, operator: Exists}]}",
            "karpenter.k8s.aws/instance-family",
        ),
        (&format!("fleet: {{requirements: [{{{cpu}, operator: In}}]}}"), "needs at least one value"),
        (
            &format!("fleet: {{requirements: [{{{cpu}, operator: Exists, values: ['1']}}]}}"),
            "takes no values",
        ),
        (
            &format!("fleet: {{requirements: [{{{cpu}, operator: Gt, values: [few]}}]}}"),
            "needs one whole number",
        ),
        (
            &format!("fleet: {{requirements: [{{{market}, values: [Spot]}}]}}"),
            "is not one of on-demand, spot",
        ),
        (
            &format!("fleet: {{markets: [spot], requirements: [{{{market}, values: [on-demand]}}]}}"),
            "allows none",
        ),
        (
            &format!("fleet: {{requirements: [{}]}}", format!("{{{cpu}, operator: Exists}},").repeat(101)),
            "more than 100",
        ),
        ("fleet: {}, pricePerHour: 1", "pricePerHour"),
    ] {
        let json = foreign(&format!("{{autoScalingGroup: a, maxSize: 1, {fields}}}"));
        let error = format!("{:?}", Spec::from_json(Kind::NodeGroup, &json).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_node_pool_becomes_a_fleet_in_dry_run_with_its_requirements_limits_and_budgets() {
    let out = imported(&foreign(KARPENTER));
    let group = spec_of(&out, Kind::NodeGroup);
    let expected = foreign(
        "{autoScalingGroup: general, maxSize: 70, priority: 20, dryRun: true,
          template: {labels: {team: shop, karpenter.sh/nodepool: general}, resources: {pods: 58},
            taints: [{key: shop, value: 'yes', effect: NoSchedule}]},
          fleet: {markets: [spot, on-demand], maxCpu: 1000, maxMemory: 4000Gi, requirements: [
            {key: karpenter.k8s.aws/instance-category, operator: In, values: [c, m]},
            {key: karpenter.k8s.aws/instance-generation, operator: Gt, values: ['4']}]},
          scaleDown: {unneededTime: 2m},
          disruption: {consolidate: true, replaceOutdated: true, maxNodeAge: 100h, budgets: [
            {nodes: 20%, causes: [Empty, Outdated]},
            {nodes: '0', during: {allow: [{days: [Mon, Tue, Wed, Thu, Fri], from: '09:00', to: '17:00'}]}}]}}",
    );
    assert_eq!(Spec::from_json(Kind::NodeGroup, group), Spec::from_json(Kind::NodeGroup, &expected));
    let scale_up = &spec_of(&out, Kind::Autoscaler)["scaleUp"];
    assert_eq!(scale_up["startupTaints"], json!(["cni.example/not-ready"]));
    assert_eq!(scale_up["expanders"], json!(["priority"]));
}

#[test]
fn the_notes_say_what_the_launch_template_must_provide_and_repeat_no_user_data() {
    let notes = imported(&foreign(KARPENTER)).notes.join("\n");
    for text in [
        "team=shop",
        "cni.example/not-ready=:NoExecute",
        "IamInstanceProfile: nodes",
        "al2023@latest",
        "AZRebalance",
        "would replace it",
        "UserData",
    ] {
        assert!(notes.contains(text), "{text} in {notes}");
    }
    assert!(!notes.contains("hush"));
}

#[test]
fn a_pool_that_never_disrupts_does_not_begin_to() {
    let group = |old, new| spec_of(&pool_with(old, new), Kind::NodeGroup).clone();
    assert!(group("expireAfter: 100h", "expireAfter: Never")["disruption"]["maxNodeAge"].is_null());
    assert_eq!(group("consolidateAfter: 2m", "consolidateAfter: Never")["scaleDown"]["enabled"], false);
    let only_empty = group("WhenEmptyOrUnderutilized", "WhenEmpty");
    assert_eq!(only_empty["disruption"]["consolidate"], false);
    assert!(only_empty["scaleDown"]["utilizationThreshold"].as_f64().unwrap() < 0.001);
}

#[test]
fn a_budgets_schedule_becomes_hours_of_the_week_or_else_always_applies() {
    let hours = |schedule: &str| {
        let out = pool_with("0 9 * * mon-fri", schedule);
        let allowed = spec_of(&out, Kind::NodeGroup)["disruption"]["budgets"][1]["during"]["allow"].clone();
        assert_eq!(allowed.is_null(), out.notes.iter().any(|note| note.contains("now always applies")));
        let text = |period: &Json| {
            format!("{} {}-{}", period["days"], period["from"], period["to"]).replace('"', "")
        };
        Vec::from_iter(allowed.as_array().into_iter().flatten().map(text)).join(" ")
    };
    assert_eq!(hours("30 20 * * 0"), "[Mon] 00:00-04:30 [Sun] 20:30-24:00");
    assert_eq!(hours("0 9 * * 1/2"), "[Mon,Wed,Fri] 09:00-17:00");
    assert_eq!(hours("@weekly"), "[Sun] 00:00-08:00");
    assert_eq!(hours("0 */12 * * 6,7"), "[Sat,Sun] 00:00-08:00 [Sat,Sun] 12:00-20:00");
    for other in ["0 0 1 * *", "@monthly", "0 25 * * *", "*/0 * * * *", ""] {
        assert_eq!(hours(other), "", "{other}");
    }
}

#[test]
fn what_a_pool_says_is_carried_or_noted_or_refused() {
    let usual = imported(&foreign(KARPENTER)).notes.len();
    for (old, new, errors, notes) in [
        ("values: [c, m]", "values: [c, m], minValues: 2", 0, 1),
        ("nodes: 70", "nvidia.com/gpu: 4", 0, 1),
        ("expireAfter: 100h", "terminationGracePeriod: 1h", 0, 1),
        ("[spot, on-demand]", "[reserved]", 0, 1),
        ("karpenter.sh/capacity-type", "example.com/either", 0, 2),
        ("[spot, on-demand]", "[Spot]", 1, 0),
        ("values: [\"5\"]", "values: [five]", 1, 0),
        ("cpu: 1000", "cpu: lots", 1, 0),
        (", duration: 8h", "", 1, 0),
        ("WhenEmptyOrUnderutilized", "Sometimes", 1, 0),
    ] {
        let out = pool_with(old, new);
        assert_eq!(out.errors.len(), errors, "{new}: {:?}", out.errors);
        assert!(errors > 0 || out.notes.len() == usual + notes, "{new}: {:?}", out.notes);
    }
}

#[test]
fn a_damaged_pool_gives_valid_objects_and_messages_that_name_the_file() {
    check(400, json_mutant(foreign(KARPENTER)), |json| {
        let Imported { objects, notes, errors } = imported(json);
        assert!(notes.iter().chain(&errors).all(|message| message.starts_with("file:")));
        for object in objects {
            assert_eq!(Spec::from_json(object.key.kind, &object.json), Ok(object.spec));
        }
    });
}

#[test]
fn escalators_types_and_lifecycle_become_a_fleet_only_where_it_would_launch_one() {
    let fleet = |aws: &str| {
        let group = format!(
            "{{name: c, cloud_provider_group_name: c, max_nodes: 9, aws: {{{aws}}}, scale_up_threshold_percent: 70, \
             taint_upper_capacity_threshold_percent: 40, taint_lower_capacity_threshold_percent: 10, \
             hard_delete_grace_period: 10m}}"
        );
        spec_of(&imported(&foreign(&format!("node_groups: [{group}]"))), Kind::NodeGroup)["fleet"].clone()
    };
    let choices = "lifecycle: spot, instance_type_overrides: [m5.large, m5a.large]";
    let types = json!({"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["m5.large", "m5a.large"]});
    assert_eq!(
        fleet(&format!("launch_template_id: lt-1, {choices}")),
        json!({"markets": ["spot"], "requirements": [types]})
    );
    assert!(fleet(choices).is_null() && fleet("launch_template_id: lt-1").is_null());
}

#[test]
fn auto_modes_labels_and_the_old_zone_label_are_carried_under_their_usual_names() {
    for (written, usual) in [
        ("eks.amazonaws.com/instance-family", "karpenter.k8s.aws/instance-family"),
        ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ] {
        let out = pool_with("karpenter.k8s.aws/instance-category", written);
        assert_eq!(spec_of(&out, Kind::NodeGroup)["fleet"]["requirements"][0]["key"], usual);
    }
}
