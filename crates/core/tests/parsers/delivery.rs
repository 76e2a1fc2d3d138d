//! Keptn's scripts and apps, and Argo's analyses.

use serde_json::{Value as Json, json};
use slipway_core::import::Imported;

use crate::imports::{foreign, imported};

fn convert(objects: &[String]) -> Imported {
    let out = imported(&objects.iter().map(|yaml| foreign(yaml)).collect());
    assert_eq!(out.errors, [""; 0]);
    out
}

#[track_caller]
fn spec<'o>(out: &'o Imported, name: &str) -> &'o Json {
    let found = out.objects.iter().find(|object| object.key.name == name);
    &found.unwrap_or_else(|| panic!("there is no {name}: {:?}", out.notes)).json
}

fn object(kind: &str, name: &str, spec: &str) -> String {
    format!("{{kind: {kind}, metadata: {{name: {name}, namespace: shop}}, spec: {{{spec}}}}}")
}

fn task(name: &str, spec: &str) -> String {
    object("KeptnTaskDefinition", name, spec)
}

fn analysis(metrics: &str) -> Imported {
    let spec = format!("args: [{{name: app, value: web}}, {{name: unset}}], metrics: [{metrics}]");
    convert(&[object("AnalysisTemplate", "calm", &spec)])
}

fn query(rest: &str) -> String {
    format!(
        "{{name: up, provider: {{prometheus: {{address: 'http://p', query: 'up{{{{ args.app }}}}'}}}}, {rest}}}"
    )
}

#[test]
fn a_script_runs_its_parents_code_with_its_own_parameters() {
    let out = convert(&[
        task("base", "deno: {inline: {code: 'log(`${a}`)'}, parameters: {map: {a: '1', b: '2'}}}"),
        task(
            "child",
            "function: {functionRef: {name: base}, parameters: {map: {b: '3'}}, secureParameters: {secret: hook}}",
        ),
    ]);
    let template = &spec(&out, "shop.child")["job"]["template"];
    let container = &template["spec"]["containers"][0];
    let variable =
        |name: &str| container["env"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
    assert_eq!(template["metadata"]["annotations"]["script.slipway.dev/code"], "log(`${a}`)");
    assert!(container["image"].as_str().unwrap().contains("denoland/deno"));
    assert_eq!(variable("DATA")["value"], r#"{"a":"1","b":"3"}"#);
    assert_eq!(
        variable("SECURE_DATA")["valueFrom"]["secretKeyRef"],
        json!({"name": "hook", "key": "SECURE_DATA"})
    );
}

#[test]
fn a_script_may_come_from_a_url_or_a_configmap_but_not_from_itself() {
    let out = convert(&[
        task("fetched", "python: {httpRef: {url: 'https://a.example/t.py'}}"),
        task("mounted", "python: {configMapRef: {name: code}, inline: {code: ''}}"),
        task("circle", "deno: {functionRef: {name: circle}}"),
        task("orphan", "deno: {functionRef: {name: absent}}"),
    ]);
    let pod = |name| &spec(&out, name)["job"]["template"]["spec"];
    assert_eq!(pod("shop.fetched")["containers"][0]["env"][0]["value"], "https://a.example/t.py");
    assert_eq!(pod("shop.mounted")["volumes"][0]["configMap"]["name"], "code");
    let notes = out.notes.join("\n");
    assert!(
        out.objects.len() == 2 && notes.contains("circle") && notes.contains("absent is not in the input"),
        "{notes}"
    );
}

#[test]
fn an_app_becomes_a_gate_with_shared_checks_in_keptns_order_or_nothing() {
    let script = "deno: {inline: {code: x}}";
    let phases = "preDeploymentTasks: [migrate], postDeploymentTasks: [migrate], promotionTasks: [tell]";
    let out = convert(&[
        object("KeptnAppContext", "store", phases),
        object("KeptnApp", "half", "preDeploymentTasks: [migrate, absent]"),
        task("migrate", script),
        task("tell", script),
    ]);
    let gate = spec(&out, "shop.store");
    assert_eq!(
        json!([gate["namespaces"], gate["apps"], gate["checks"], gate["postChecks"]]),
        json!([
            ["shop"],
            ["store"],
            ["shop.store.pre.migrate"],
            ["shop.store.post.migrate", "shop.store.post.tell"]
        ])
    );
    let last = spec(&out, "shop.store.post.tell");
    assert_eq!(json!([last["per"], last["after"]]), json!(["app", ["shop.store.post.migrate"]]));
    assert!(out.objects.iter().all(|object| !object.key.name.contains("half")));
    assert!(
        out.notes.iter().any(|note| note.contains("the app shop/half is not carried")),
        "{:?}",
        out.notes
    );
}

#[test]
fn a_task_that_a_workload_names_before_and_after_gets_a_twin() {
    let annotations = "{keptn.sh/pre-deployment-tasks: tell, keptn.sh/post-deployment-tasks: tell}";
    let workload =
        format!("{{kind: Deployment, metadata: {{name: web, namespace: shop, annotations: {annotations}}}}}");
    let out = convert(&[workload, task("tell", "deno: {inline: {code: x}}")]);
    assert_eq!(spec(&out, "shop.tell.post"), spec(&out, "shop.tell"));
}

#[test]
fn a_plain_comparison_is_carried_with_its_counts() {
    for (condition, expected) in [
        ("successCondition: 'result[0] >= 0.95'", ">= 0.95"),
        ("failureCondition: 'asFloat(result) > 3'", "<= 3"),
        ("successCondition: 'all(result, {# < 9})', failureCondition: 'any(result, {# >= 9})'", "< 9"),
    ] {
        let out = analysis(&query(&format!("{condition}, count: 3, failureLimit: 1, interval: 5h")));
        let check = spec(&out, "shop.calm");
        assert!(out.notes[0].contains("in a row"), "{:?}", out.notes);
        assert_eq!(check["prometheus"], json!({"url": "http://p", "query": "upweb", "condition": expected}));
        assert_eq!(
            json!([check["consecutivePasses"], check["retries"], check["timeout"]]),
            json!([3, 1, "108600s"])
        );
    }
}

#[test]
fn an_analysis_with_one_metric_that_cannot_be_carried_is_named_and_left_out() {
    for (metric, why) in [
        (query("successCondition: 'len(result) == 0 || result[0] < 1'"), "no plain comparison"),
        (query("successCondition: 'any(result, {# < 1})'"), "no plain comparison"),
        (query("successCondition: 'result < 1', failureCondition: 'result > 2'"), "inconclusive"),
        (query("successCondition: 'result < {{args.unset}}'"), "the argument unset"),
        ("{name: j, provider: {job: {spec: {completions: 3}}}}".to_owned(), "uses completions"),
        ("{name: d, provider: {datadog: {query: q}}}".to_owned(), "the provider datadog"),
    ] {
        let out = analysis(&format!("{}, {metric}", query("successCondition: 'result < 1'")));
        assert!(out.objects.is_empty() && out.notes[0].contains(why), "{why}: {:?}", out.notes);
    }
}

#[test]
fn a_jobs_deadline_is_carried_and_its_shell_keeps_its_own_variables() {
    let container = "{name: a, image: a, args: ['echo ${image} $${version} ${HOME}']}";
    let job = format!("{{activeDeadlineSeconds: 1800, template: {{spec: {{containers: [{container}]}}}}}}");
    let argo = analysis(&format!("{{name: j, maxFailures: 1, provider: {{job: {{spec: {job}}}}}}}"));
    let keptn = convert(&[task("calm", &format!("container: {container}"))]);
    for out in [&argo, &keptn] {
        let container = &spec(out, "shop.calm")["job"]["template"]["spec"]["containers"][0];
        assert_eq!(container["args"][0], "echo $${image} $${version} ${HOME}");
    }
    let check = spec(&argo, "shop.calm");
    assert_eq!([&check["attemptTimeout"], &check["timeout"]], ["1800s", "2400s"]);
    assert!(argo.notes.iter().any(|note| note.contains("maxFailures")), "{:?}", argo.notes);
}
