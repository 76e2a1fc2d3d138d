//! Other tools' flags and files.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value as Json, json};
use slipway_core::document::parse_str;
use slipway_core::import::{Imported, import, parse_discovery, parse_nodes_flag, read_settings};
use slipway_core::spec::Spec;

use crate::accepted;
use crate::documents::to_json;
use crate::property::{check, check_mutants, joined, json_mutant};

const FOREIGN: &str = r#"
- kind: Deployment
  spec: {template: {spec: {containers: [{name: cluster-autoscaler, args: ["--nodes=1:5:a", "--cores-total=0:9"]}]}}}
- {kind: ConfigMap, data: {priorities: "10: [a.*]"}}
- {kind: ConfigMap, data: {settings: "nodeGroups: [{name: b, minSize: 0, maxSize: 2}]"}}
- node_groups:
  - {name: c, cloud_provider_group_name: c, label_key: k, label_value: v, max_nodes: 9,
     scale_up_threshold_percent: 70, taint_upper_capacity_threshold_percent: 40,
     taint_lower_capacity_threshold_percent: 10, hard_delete_grace_period: 10m}
- {kind: KeptnTaskDefinition, metadata: {name: t}, spec: {container: {name: t, image: i, volumeMounts: [{name: v, mountPath: /v}]}}}
- {kind: KeptnEvaluationDefinition, metadata: {name: e}, spec: {retries: 3, objectives: [{keptnMetricRef: {name: m}, evaluationTarget: <1}]}}
- {kind: KeptnMetric, metadata: {name: m}, spec: {provider: {name: prometheus}, query: up}}
- {kind: KeptnMetricsProvider, metadata: {name: prometheus}, spec: {targetServer: "http://p"}}
"#;

fn foreign(yaml: &str) -> Json {
    to_json(&parse_str(yaml).unwrap()[0])
}

fn imported(json: &Json) -> Imported {
    import(&[("file".into(), json.into())])
}

#[test]
fn listed_groups_and_discovery_tags_read_back() {
    check(500, (0..9u32, 0..9u32, joined(&["a", ":", "=", "日", " b"], 4)), |(min, max, name)| {
        let group = accepted(parse_nodes_flag(&format!("{min}:{max}:{name}")));
        let expected = (min <= max && !name.is_empty()).then_some((*min, *max, name));
        assert_eq!(group.as_ref().map(|group| (group.min_size, group.max_size, &group.name)), expected);
        let settings = json!({"nodeGroups": [{"name": name, "minSize": min, "maxSize": max}]});
        assert_eq!(accepted(read_settings(&settings.to_string())), group.map(|group| vec![group]));
        let tags = vec![("k".into(), Some(name.clone()).filter(|name| !name.is_empty())), ("l".into(), None)];
        assert_eq!(parse_discovery(&format!("asg:tag=k={name},l")), Ok(tags));
    });
    check_mutants(&["1:10:a:b", "asg:tag=a,b=c"], |text| {
        assert!(accepted(parse_nodes_flag(text)).is_none_or(|group| text.ends_with(&group.name)));
        let tags = accepted(parse_discovery(text));
        assert!(tags.is_none_or(|tags| tags.iter().all(|(key, _)| !key.is_empty() && text.contains(key))));
    });
}

#[test]
fn flags_mean_the_same_however_a_shell_command_spells_them() {
    let flags = [("nodes", "1:5:a"), ("expendable-pods-priority-cutoff", "-5"), ("expander", "priority")];
    let objects = |command: Json| {
        let containers = json!([{"name": "cluster-autoscaler", "command": command}]);
        let out = imported(
            &json!({"kind": "Deployment", "spec": {"template": {"spec": {"containers": containers}}}}),
        );
        assert_eq!((out.errors, out.notes), (vec![], vec![]));
        out.objects
    };
    let plain = flags.iter().map(|(flag, value)| format!("--{flag}={value}"));
    let expected = objects(plain.chain(["--balance-similar-node-groups=true".into()]).collect());
    let spelt = |(flag, value): (&'static str, &'static str)| {
        let spellings = (select(&[" ", " \\\n  "]), select(&["=", " "]), select(&["", "'", "\""]));
        spellings.prop_map(move |(gap, sign, quote)| format!("{gap}--{flag}{sign}{quote}{value}{quote}"))
    };
    let lines = flags
        .map(spelt)
        .prop_map(|flags| format!("./cluster-autoscaler --balance-similar-node-groups{}", flags.concat()));
    check(100, lines, |line| assert_eq!(objects(json!(["sh", "-c", line])), expected));
}

#[test]
fn damaged_input_gives_valid_objects_and_messages_that_name_the_file() {
    let whole = foreign(FOREIGN);
    assert_eq!(imported(&whole).objects.len(), 6);
    check(400, json_mutant(whole), |json| {
        let Imported { objects, notes, errors } = imported(json);
        assert!(notes.iter().chain(&errors).all(|message| message.starts_with("file:")));
        for object in objects {
            assert_eq!(Spec::from_json(object.key.kind, &object.json), Ok(object.spec));
        }
    });
}

#[test]
fn a_value_that_cannot_be_read_is_reported_and_not_replaced() {
    for (good, bad) in [
        ("retries: 3", "retries: many"),
        ("retries: 3", "retries: [3]"),
        ("spec: {container", "spec: {timeout: [1m], container"),
        ("[a.*]", "[[xy]]"),
        ("[a.*]", "a.*"),
        ("10: [a.*]", "a.*"),
    ] {
        let Imported { notes, errors, .. } = imported(&foreign(&FOREIGN.replace(good, bad)));
        assert_eq!(notes.len() + errors.len(), 1, "{bad}");
    }
}
