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

pub fn foreign(yaml: &str) -> Json {
    to_json(&parse_str(yaml).unwrap()[0])
}

pub fn imported(json: &Json) -> Imported {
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
    let flags = [("nodes", "1:5:a"), ("expendable-pods-priority-cutoff", "-5"), ("expander", "most-pods")];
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

fn deployment(container: &str) -> Imported {
    let map = "{kind: ConfigMap, metadata: {name: vars}, data: {MAX: '7'}}";
    let deployment = format!(
        "{{kind: Deployment, spec: {{template: {{spec: {{containers: [{{name: cluster-autoscaler, {container}}}]}}}}}}}}"
    );
    imported(&foreign(&format!("[{deployment}, {map}]")))
}

#[test]
fn variables_are_filled_in_as_the_kubelet_and_a_shell_would() {
    let env = "env: [{name: A, value: lab}, {name: B, value: '$(A)-workers'}, \
        {name: MAX, valueFrom: {configMapKeyRef: {name: vars, key: MAX}}}]";
    for command in [
        format!("{env}, args: ['--nodes=1:$(MAX):$(B)']"),
        format!("{env}, command: [sh, -c, './ca --nodes=1:$MAX:${{A}}-workers']"),
        "envFrom: [{prefix: V_, configMapRef: {name: vars}}], args: ['--nodes=1:$(V_MAX):lab-workers']"
            .to_owned(),
    ] {
        let spec = &deployment(&command).objects[0].json;
        assert_eq!(
            (&spec["autoScalingGroup"], &spec["maxSize"]),
            (&json!("lab-workers"), &json!(7)),
            "{command}"
        );
    }
}

#[test]
fn a_variable_that_cannot_be_known_is_an_error_where_it_matters() {
    for (command, errors) in [
        ("env: [{name: A, valueFrom: {secretKeyRef: {name: s, key: k}}}], args: ['--nodes=1:2:$(A)']", 1),
        ("args: ['--node-group-auto-discovery=asg:tag=$(CLUSTER)']", 1),
        ("command: [sh, -c, './ca --v=4 $EXTRA']", 1),
        ("args: ['--nodes=1:2:${CLUSTER}-workers']", 1),
        ("args: ['--namespace=$(POD_NAMESPACE)', '--nodes=1:2:cost$center']", 0),
    ] {
        let found = deployment(command).errors;
        assert_eq!(found.len(), errors, "{command}");
        assert!(found.iter().all(|error| error.contains("is not in the input")));
    }
}

#[test]
fn variables_that_double_each_other_do_not_fill_the_memory() {
    let env = (1..200)
        .map(|n| format!("{{name: V{n}, value: '$(V{0})$(V{0})'}}", n - 1))
        .collect::<Vec<_>>()
        .join(", ");
    assert_eq!(deployment(&format!("env: [{env}], args: ['--nodes=1:2:$(V199)']")).errors.len(), 1);
}

#[test]
fn a_fractional_percentage_is_rounded_down_and_gos_other_spellings_are_read() {
    let out = deployment("args: [--max-total-unready-percentage=33.5, --scale_down_enabled=0]");
    let settings = &out.objects[0].json["scaleDown"];
    assert_eq!((&settings["maxUnreadyPercent"], &settings["enabled"]), (&json!(33), &json!(false)));
    assert!(out.notes[0].ends_with("is rounded down to 33"));
}

#[test]
fn missing_priorities_and_helm_values_get_a_note() {
    assert!(
        deployment("args: [--expander=priority]").notes[0].contains("cluster-autoscaler-priority-expander")
    );
    let values = imported(&foreign("{autoDiscovery: {clusterName: lab}, extraArgs: {v: 4}}"));
    assert!(values.notes[0].contains("helm get manifest"));
}

#[test]
fn the_priorities_of_discovered_groups_become_group_rules_from_the_highest_down() {
    let discovering = FOREIGN.replace("--nodes=1:5:a", "--node-group-auto-discovery=asg:tag=a");
    let out = imported(&foreign(&discovering.replace("10: [a.*]", "{10: [.*], 50: [.*spot.*]}")));
    assert_eq!(
        out.objects[0].json["groupRules"],
        json!([{"namePattern": ".*spot.*", "priority": 50}, {"namePattern": ".*", "priority": 10}])
    );
}

#[test]
fn a_configmap_that_fills_variables_is_not_said_to_be_left_out() {
    let is_left_out =
        |container| deployment(container).notes.iter().any(|note| note.contains("ConfigMap vars"));
    assert!(is_left_out("args: [--v=4]"));
    assert!(!is_left_out("envFrom: [{configMapRef: {name: vars}}]"));
    assert!(!is_left_out("env: [{name: MAX, valueFrom: {configMapKeyRef: {name: vars, key: MAX}}}]"));
}

#[test]
fn priorities_that_cannot_be_used_say_why() {
    let notes = |table: &str| {
        imported(&foreign(&format!("[{{kind: ConfigMap, data: {{priorities: '{table}'}}}}]")))
            .notes
            .join("\n")
    };
    assert!(notes("10: [\"*spot\"]").contains("is not a regular expression"));
    assert!(notes("high: [spot]").contains("it is not a whole number"));
    assert!(notes("10: [spot]").contains("add Cluster Autoscaler's Deployment"));
}
