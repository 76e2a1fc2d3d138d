//! The CLI, and the files that people hand it.

use slipway_api::pb;
use slipway_integration::host::block_on;
use slipway_integration::objects::spec;
use slipway_integration::server::run;
use slipway_integration::until;
use tonic_types::StatusExt;

use crate::{quickstart, server};

#[test]
fn a_change_is_atomic_versioned_and_can_be_shown_and_rolled_back() {
    let (host, postgres, server) = server(true, &[]);
    let watch = host.spawn("watch", &mut server.command("get nodegroups --watch"));
    until("the watch has started", || watch.log().contains("NAME"));
    assert_eq!(
        server.cli_with("apply --dry-run -f -", quickstart()).ok().matches("created (dry run)").count(),
        6
    );
    assert_eq!(postgres.query("SELECT count(*) FROM history"), "0");
    assert_eq!(server.cli_with("apply -f -", quickstart()).ok().matches("created").count(), 6);

    let exported = server.cli("get all -o yaml").ok();
    for again in [quickstart(), exported.clone(), server.cli("get all -o json").ok()] {
        assert_eq!(server.cli_with("apply -f -", again).ok().matches("unchanged").count(), 6);
    }
    assert_eq!(postgres.query("SELECT store_revision FROM clusters"), "1");

    let larger = quickstart().replace("maxSize: 50", "maxSize: 60");
    server.cli_with("diff -f -", &larger).fails(1, "-  maxSize: 50\n+  maxSize: 60\n");
    server.cli_with("apply -f -", &larger).ok();
    until("the watch shows the change", || watch.log().contains(" 60 "));
    // The Check comes first and is in order; it must not be stored when the stale NodeGroup is refused.
    server
        .cli_with("apply -f -", exported.replace("timeout: 24h", "timeout: 1h"))
        .fails(4, "NodeGroup general is at version 2 and not 1");
    assert_eq!(server.json("get checks sign-off")["spec"]["timeout"], "24h");

    server.cli("delete check sign-off").fails(4, "is named by Gate shop");
    server.cli("rollback nodegroup general").fails(0, "rolled back to version 1, as version 3");
    server.cli("delete nodegroup general").ok();
    server.cli("get nodegroups general").fails(3, "there is no NodeGroup general");
    server.cli("rollback nodegroup general --to 2").ok();
    let history = server.cli("history nodegroup general").ok();
    let changes: Vec<_> =
        history.lines().skip(1).map(|line| line.split_once("first-admin").unwrap().1.trim()).collect();
    assert_eq!(changes, ["created", "maxSize: 50 → 60", "maxSize: 60 → 50", "deleted", "created"]);

    server.cli("status").fails(1, "has no connected leader");
    server
        .cli("wait -n shop --workload web --version 1 --timeout 100ms")
        .fails(7, "not released within 100ms");
    server.cli("completions bash").fails(0, "rollback");
    server.cli("--version").fails(0, "slipway 0.");
}

#[test]
fn files_as_people_save_them_give_the_same_result_as_clean_ones() {
    let (_host, _postgres, server) = server(false, &[]);
    let clean = spec(
        "NodeGroup",
        "a",
        "autoScalingGroup: a, maxSize: 3, template: {labels: {x: 'true', y: '1.10', z: 'no', w: '010'}, resources: {cpu: '2'}}",
    );
    server.apply(std::slice::from_ref(&clean));
    let labels = server.json("get nodegroups a")["spec"]["template"]["labels"].clone();
    assert_eq!(labels, serde_json::json!({"x": "true", "y": "1.10", "z": "no", "w": "010"}));

    let anchored = "apiVersion: slipway.dev/v1\nkind: NodeGroup\nmetadata:\n  name: &name a # a comment\nspec:\n  autoScalingGroup: *name\n  maxSize: \"3\"\n  \
        template:\n    labels:\n      <<: {x: true, y: 2}\n      y: 1.10\n      z: no\n      w: 010\n    resources: {cpu: 2}\n";
    let utf16: Vec<u8> = format!("\u{feff}{anchored}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        clean.replace('\'', "").into_bytes(),
        format!("\u{feff}---\n# nothing\n---\n{anchored}...\n---\n").replace('\n', "\r\n").into_bytes(),
        utf16,
        server.cli("get nodegroups a -o json").ok().replace("  ", "\t").into_bytes(),
        server.cli("get nodegroups a -o yaml").ok().into_bytes(),
    ];
    for variant in variants {
        assert_eq!(
            server.cli_with("apply -f -", &variant).ok(),
            "nodegroup/a unchanged\n",
            "{}",
            String::from_utf8_lossy(&variant)
        );
    }
}

const BROKEN: &str = "apiVersion: slipway.dev/v1
kind: NodeGroup
metadata: {name: a}
spec:
  autoScalingGroup: taken
  minSize: 5
  maxSize: 2
  pricePerHours: 1
  scaleDown:
    unneededTime: 10
  template:
    taints: [{key: k, effect: Never}]
  priority: 1
  priority: 2
---
apiVersion: slipway.dev/v1
kind: Gate
metadata: {name: g}
spec:
  selector:
    matchExpressions: [{key: tier, operator: In}]
  checks: [missing]
---
apiVersion: slipway.dev/v1
kind: Check
metadata: {name: fine}
spec: {external: {}}
";

#[test]
fn every_problem_is_reported_at_once_with_file_line_and_path_and_nothing_is_stored() {
    let (host, postgres, server) = server(false, &[]);
    server.apply(&[spec("NodeGroup", "first", "autoScalingGroup: taken, maxSize: 1")]);
    host.write("broken.yaml", BROKEN);
    let expected = r#"error: broken.yaml:5: spec.autoScalingGroup: NodeGroup first also names the Auto Scaling group "taken"
error: broken.yaml:6: spec.minSize: 5 is above maxSize (2)
error: broken.yaml:8: spec.pricePerHours: unknown field; did you mean "pricePerHour"?
error: broken.yaml:10: spec.scaleDown.unneededTime: "10" is not a duration; write it like 500ms, 90s or 1h30m
error: broken.yaml:12: spec.template.taints[0].effect: "Never" is not one of NoSchedule, PreferNoSchedule, NoExecute
error: broken.yaml:14: spec.priority: this key is given more than once
error: broken.yaml:21: spec.selector.matchExpressions[0].values: the operator In needs at least one value
error: broken.yaml:22: spec.checks[0]: there is no Check "missing" in the cluster default
"#;
    assert_eq!(server.cli("apply -f broken.yaml").fails(2, "").stderr, expected);
    assert_eq!(server.cli("validate -f broken.yaml").fails(2, "").stderr.lines().count(), 6);
    assert_eq!(postgres.query("SELECT count(*) FROM resources"), "1");

    let mut typed = crate::store::group("b", 1);
    if let Some(pb::resource::Spec::NodeGroup(spec)) = &mut typed.spec {
        (spec.min_size, spec.price_per_hour) = (Some(2), Some(f64::NAN));
    }
    let status =
        block_on(server.client().config().apply(pb::ApplyRequest { resources: vec![typed], dry_run: false }))
            .unwrap_err();
    let fields: Vec<_> = status
        .get_details_bad_request()
        .unwrap()
        .field_violations
        .into_iter()
        .map(|violation| violation.field)
        .collect();
    assert_eq!(
        (status.code(), fields.join(" ").as_str()),
        (tonic::Code::InvalidArgument, "resources[0].nodeGroup.pricePerHour resources[0].nodeGroup.minSize")
    );

    let bomb = (1..12).fold("a0: &a0 [x, x, x, x, x, x, x, x]\n".to_owned(), |text, n| {
        format!("{text}a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(8))
    });
    let job = |container: &str| {
        spec(
            "Check",
            "j",
            &format!("job: {{template: {{spec: {{containers: [{{name: a, image: a, {container}}}]}}}}}}"),
        )
    };
    let refused = [
        (bomb, "expands to more than"),
        ("[".repeat(100) + &"]".repeat(100), "nested more than 32"),
        ("#".repeat(3 << 20), "larger than 2 MiB"),
        (format!("[{}]", "{}, ".repeat(1001)), "more than the 1000"),
        ("a: 1\n\0b: 2".into(), "<stdin>:2: this line holds a NUL"),
        ("kind: List\nitem: []".into(), "kind"),
        (
            spec("Check", "a", "http: {url: 'https://${workload}/', headersFromSecret: {name: api}}"),
            "who gets the Secret",
        ),
        (spec("Check", "a", "http: {url: 'https://user:hunter2@host'}"), "take the credentials out"),
        (
            spec("Check", "a", "http: {url: 'https://host', headers: {Authorization: hunter2}}"),
            "headersFromSecret",
        ),
        (spec("Check", "a", "external: {}, after: [a]"), "neither could start"),
        (
            spec(
                "Check",
                "j",
                &format!(
                    "job: {{template: {{metadata: {{managedFields: [{{fieldsV1: {}{}}}]}}}}}}",
                    "[".repeat(23),
                    "]".repeat(23)
                ),
            ),
            "spec: nested more than 28",
        ),
        (job("comand: [a]"), "containers[0].comand: unknown field; did you mean \"command\""),
        (job("ports: [{containerPort: http}]"), "containers[0].ports[0].containerPort: invalid type"),
        (job("env: [{name: DB_PASSWORD, value: hunter2}]"), "use valueFrom.secretKeyRef"),
    ];
    for (input, message) in refused {
        assert!(!server.cli_with("apply -f -", input).fails(2, message).stderr.contains("hunter2"));
    }
}

const OTHER_TOOLS: &str = r#"
kind: Deployment
metadata: {name: cluster-autoscaler}
spec:
  template:
    spec:
      containers:
        - name: cluster-autoscaler
          command: [./cluster-autoscaler, --v=4, "--nodes=1:10:spot:a", "--expander=priority,random", --min-replica-count, "2", --balance-similar-node-groups]
---
kind: ConfigMap
data: {priorities: "10: ['spot.*']"}
---
kind: ConfigMap
data: {settings: '{"nodeGroups": [{"name": "listed", "minSize": 0, "maxSize": 4}]}'}
---
node_groups:
  - {name: builds, label_key: pool, label_value: builds, cloud_provider_group_name: ci, max_nodes: 8, scale_up_threshold_percent: 75, aws: {lifecycle: spot},
     taint_upper_capacity_threshold_percent: 50, taint_lower_capacity_threshold_percent: 20, soft_delete_grace_period: 2m, hard_delete_grace_period: 3h}
---
{kind: KeptnTaskDefinition, metadata: {name: smoke, namespace: shop}, spec: {container: {name: test, image: "curl:1", args: [1.10]}}}
---
{kind: KeptnTaskDefinition, metadata: {name: smoke, namespace: blog}, spec: {retries: 2, container: {name: test, image: "curl:2"}}}
---
{kind: KeptnTaskDefinition, metadata: {name: script, namespace: shop}, spec: {deno: {functionRef: {name: absent}}}}
---
{kind: KeptnMetricsProvider, metadata: {name: main, namespace: shop}, spec: {type: prometheus, targetServer: "http://prometheus:9090"}}
---
{kind: KeptnMetric, metadata: {name: errors, namespace: shop}, spec: {provider: {name: main}, query: "sum(errors)"}}
---
{kind: KeptnEvaluationDefinition, metadata: {name: calm, namespace: shop}, spec: {objectives: [{keptnMetricRef: {name: errors}, evaluationTarget: "<5"}]}}
"#;

#[test]
fn what_is_imported_applies_and_what_is_not_carried_is_listed() {
    let (_host, _postgres, server) = server(false, &[]);
    let imported = server.cli_with("import -f -", OTHER_TOOLS);
    for note in [
        "--v=4 is not carried",
        "no random expander",
        "aws.lifecycle of builds is not carried",
        "the task shop/script is not carried",
    ] {
        assert!(imported.stderr.contains(note), "{imported:?}");
    }
    server.cli_with("apply -f -", imported.ok()).ok();
    let groups = server.items("get nodegroups");
    let summary: Vec<_> = groups
        .iter()
        .map(|group| &group["spec"])
        .map(|spec| {
            serde_json::json!([spec["autoScalingGroup"], spec["maxSize"], spec["dryRun"], spec["priority"]])
                .to_string()
        })
        .collect();
    assert_eq!(summary, [r#"["ci",8,true,null]"#, r#"["listed",4,true,null]"#, r#"["spot:a",10,true,10]"#]);
    assert_eq!(groups[0]["spec"]["headroom"]["scaleUpPercent"], 75);
    let settings = server.json("get autoscalers default")["spec"].clone();
    assert_eq!(
        settings,
        serde_json::json!({"drain": {"minReplicaCount": 2}, "scaleUp": {"balanceSimilarGroups": true, "expanders": ["priority"]}})
    );
    assert_eq!(
        server.json("get checks shop.smoke")["spec"]["job"]["template"]["spec"]["containers"][0]["args"][0],
        "1.10"
    );
    assert_eq!(server.json("get checks blog.smoke")["spec"]["retries"], 2);
    assert_eq!(server.json("get checks shop.calm")["spec"]["prometheus"]["condition"], "<5");
}

#[test]
fn a_scripts_surroundings_change_neither_a_verdict_nor_an_exit_code() {
    let (host, _postgres, server) = server(false, &[]);
    server.apply(&[spec("Check", "sign-off", "external: {}")]);
    server.cli("status").fails(1, "has no connected leader, and there is a Check for it");

    // As in the Job of a check.
    let approve = |flags: &str| {
        run(server.command(&format!("approve sign-off {flags}")).env("SLIPWAY_REVISION", "v1-own"), b"")
    };
    assert!(approve("-n shop --workload api --version 2").ok().contains("for shop/api 2"));
    approve("").fails(3, "v1-own");
    approve("--workload api").fails(2, "--version");
    approve("--revision v1-other --version 2").fails(2, "give one or the other");

    host.write("new.yaml", spec("Check", "new", "external: {}"));
    for (arguments, code) in [("diff -f new.yaml", 1), ("status", 1), ("get checks --watch", 0)] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(
            server.command(arguments).stdout(writer).status().unwrap().code(),
            Some(code),
            "{arguments}"
        );
    }
}

#[test]
fn a_dense_graph_of_checks_is_validated_and_only_its_circle_is_refused() {
    let (_host, _postgres, server) = crate::server(false, &[]);
    let check = |n: usize, after: Vec<usize>| {
        let after: Vec<String> = after.into_iter().map(|earlier| format!("c{earlier}")).collect();
        spec("Check", &format!("c{n}"), &format!("external: {{}}, after: [{}]", after.join(", ")))
    };
    let mut checks: Vec<String> = (0..1000).map(|n| check(n, (n.saturating_sub(16)..n).collect())).collect();
    server.cli_with("apply --dry-run -f -", checks.join("\n---\n")).ok();

    checks[0] = check(0, vec![1]);
    let refusal = server.cli_with("apply --dry-run -f -", checks.join("\n---\n"));
    assert_eq!(refusal.stderr.matches("neither could start").count(), 2, "{}", refusal.stderr);
}
