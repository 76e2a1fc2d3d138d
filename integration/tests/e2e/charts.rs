//! What the charts render, and what they refuse to.

use serde_json::Value as Json;
use slipway_integration::chart::{AGENT_VALUES, CHARTS, find, helm, render};
use slipway_integration::host::{Host, fetch, free_port, tool};

const AGENTS: &str = "slipway-agents";
const SERVER: &str = "slipway-server";
const KINDS: [&str; 3] = ["scheduler", "autoscaler", "canary"];
const EXTRAS: &str = "serviceMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true,networkPolicy.enabled=true,certManager.enabled=true";

fn agents(more: &str) -> String {
    format!("--kube-version v1.34.1-eks-abc123 --set {AGENT_VALUES},{more}")
}

fn server(more: &str) -> String {
    format!("--kube-version v1.34.1 --set postgres.enabled=true,{more}")
}

fn pod_specs(objects: &[Json]) -> impl Iterator<Item = &Json> {
    objects
        .iter()
        .filter_map(|object| object.pointer("/spec/template/spec").or(object.pointer("/template/spec")))
}

#[test]
fn the_charts_pass_lint_with_every_option_and_prometheus_loads_their_rules() {
    let host = Host::new();
    for (chart, flags) in [(AGENTS, agents as fn(&str) -> String), (SERVER, server)] {
        helm(&host, "lint", chart, &format!("--strict {}", flags(""))).ok();
        helm(&host, "lint", chart, &format!("--strict {}", flags(EXTRAS))).ok();
        helm(&host, "template", chart, &flags("replica=3")).fails(1, "'replica' not allowed");

        let objects = render(
            &host,
            chart,
            &flags(&format!(
                "{EXTRAS},global.imageRegistry=mirror.example.com,imagePullSecrets[0].name=pull"
            )),
        );
        for kind in ["ServiceMonitor", "NetworkPolicy", "Certificate", "PodDisruptionBudget"] {
            assert!(objects.iter().any(|object| object["kind"] == kind), "{chart} has no {kind}");
        }
        for pod in pod_specs(&objects) {
            assert_eq!(pod["imagePullSecrets"][0]["name"], "pull");
            assert!(
                pod["tolerations"].to_string().contains("slipway.dev/unproven")
                    && pod["priorityClassName"].is_string()
            );
            for container in pod["containers"].as_array().unwrap() {
                assert!(
                    container["image"].as_str().unwrap().starts_with("mirror.example.com/"),
                    "{container}"
                );
                assert!(container["resources"]["requests"]["memory"].is_string(), "{container}");
            }
        }
        let rules = objects.iter().find(|object| object["kind"] == "PrometheusRule").unwrap();
        host.write("rules.json", rules["spec"].to_string());
        host.write("prometheus.yaml", "rule_files: [rules.json]");
        let address = format!("127.0.0.1:{}", free_port());
        let flags =
            ["--config.file=prometheus.yaml", "--web.listen-address", &address, "--storage.tsdb.path", chart];
        let prometheus = host.spawn("prometheus", host.command(tool("prometheus")).args(flags));
        prometheus.await_ready(|| {
            fetch(&format!("http://{address}/api/v1/rules")).is_some_and(|loaded| loaded.contains("slipway_"))
        });
    }
}

#[test]
fn the_permit_scheduler_follows_the_clusters_version_and_never_replaces_the_default_one() {
    let host = Host::new();
    let objects = render(&host, AGENTS, &agents(""));
    let pod = &find(&objects, "Deployment", "slipway-scheduler")["spec"]["template"]["spec"];
    assert_eq!(pod["containers"][1]["image"], "registry.k8s.io/kube-scheduler:v1.34.1");
    helm(&host, "template", AGENTS, &agents("scheduler.permit.schedulerNames={default-scheduler}"))
        .fails(1, "must not include default-scheduler");
    helm(&host, "template", AGENTS, &agents("server.url=http://a:7447")).fails(1, "needs an https://");
}

#[test]
fn no_values_make_two_actors_and_each_agent_can_be_left_out() {
    let host = Host::new();
    let elected = render(&host, AGENTS, &agents(""));
    for kind in KINDS {
        let name = format!("slipway-{kind}");
        let workload = &find(&elected, "Deployment", &name)["spec"];
        assert!(
            workload["replicas"] == 2
                && workload["template"]["spec"]["affinity"]["podAntiAffinity"].is_object()
        );

        let refuses =
            |values: &str, why: &str| drop(helm(&host, "template", AGENTS, &agents(values)).fails(1, why));
        refuses(&format!("{kind}.leaderElection=false,{kind}.replicas=2"), "every replica would act");
        refuses(&format!("{kind}.extraArgs={{--leader-elect=false}}"), "must not set");
        refuses("env[0].name=SLIPWAY_LEADER_ELECT,env[0].value=no", "must not set");

        let alone = render(&host, AGENTS, &agents(&format!("{kind}.leaderElection=false,{kind}.replicas=1")));
        let is_workload =
            |object: &&Json| object["spec"]["template"].to_string().contains(r#""--leader-elect=false""#);
        let [workload] = alone.iter().filter(is_workload).collect::<Vec<_>>()[..] else { panic!("{kind}") };
        assert!(
            workload["kind"] == "StatefulSet" || workload["spec"]["strategy"]["type"] == "Recreate",
            "{workload}"
        );

        let without = render(&host, AGENTS, &agents(&format!("{kind}.enabled=false")));
        assert!(without.iter().all(|object| object["metadata"]["name"] != name.as_str()), "{kind}");
    }
}

#[test]
fn the_console_has_a_service_of_its_own_and_an_ingress_on_request() {
    let host = Host::new();
    let arguments =
        |objects: &[Json]| find(objects, "Deployment", SERVER)["spec"]["template"]["spec"].to_string();
    let usual = render(&host, SERVER, &server("service.type=LoadBalancer"));
    assert!(arguments(&usual).contains("--console-listen=") && !arguments(&usual).contains("plain-http"));
    let service = &find(&usual, "Service", "slipway-server-console")["spec"];
    assert!(service["type"].is_null() && service["ports"][0]["appProtocol"] == "https");
    for off in ["console.enabled=false", "console=null"] {
        assert!(!Json::from(render(&host, SERVER, &server(off))).to_string().contains("console"), "{off}");
    }

    let values = [
        "console.url=https://a.example:8443,console.plainHttp=true,console.ingress.enabled=true",
        "console.ingress.className=alb,console.ingress.tlsSecret=pair,console.ingress.annotations.a=b",
        "networkPolicy.enabled=true,networkPolicy.consoleFrom[0].ipBlock.cidr=10.0.0.0/8",
    ];
    let exposed = render(&host, SERVER, &server(&values.join(",")));
    assert!(arguments(&exposed).contains(r#""--console-url=https://a.example:8443","--console-plain-http""#));
    let ingress = find(&exposed, "Ingress", "slipway-server-console");
    let [class, tls, rule] = ["ingressClassName", "tls", "rules"].map(|key| &ingress["spec"][key]);
    let found = [class, &tls[0]["secretName"], &rule[0]["host"], &ingress["metadata"]["annotations"]["a"]];
    assert_eq!(found, ["alb", "pair", "a.example", "b"]);
    let admitted = &find(&exposed, "NetworkPolicy", SERVER)["spec"]["ingress"][1];
    assert!(admitted["ports"][0]["port"] == 7448 && admitted["from"][0]["ipBlock"]["cidr"] == "10.0.0.0/8");
    helm(&host, "template", SERVER, &server("console.ingress.enabled=true")).fails(1, "console.url");
}

#[test]
fn each_charts_readme_names_every_value() {
    fn undocumented(readme: &str, path: &str, value: &Json) -> Vec<String> {
        match value.as_object().filter(|fields| !fields.is_empty()) {
            _ if readme.contains(&format!("`{path}`")) => Vec::new(),
            Some(fields) => fields
                .iter()
                .flat_map(|(key, value)| {
                    undocumented(readme, format!("{path}.{key}").trim_start_matches('.'), value)
                })
                .collect(),
            None => vec![path.to_owned()],
        }
    }
    for chart in [AGENTS, SERVER, "slipway"] {
        let [readme, values] = ["README.md", "values.yaml"]
            .map(|file| std::fs::read_to_string(format!("{CHARTS}/{chart}/{file}")).unwrap());
        assert_eq!(
            undocumented(&readme.replace("``", ""), "", &serde_saphyr::from_str(&values).unwrap()),
            [""; 0],
            "{chart}"
        );
    }
}
