//! The worked example at the top of each page, run as it is written.
//!
//! A `yaml` block that begins with `# NAME.yaml` is saved as that file. In a `console` block each `$` line is
//! run, and must print the lines after it, apart from ids, times and the order of lines. With `UPDATE_DOCS`,
//! what it really printed is written into the page.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use regex::Regex;
use serde_json::json;
use slipway_integration::host::{Host, binary, tool};
use slipway_integration::machines::Boot;
use slipway_integration::objects::{deployment, name, namespace, node, pod, spec, template, workload};
use slipway_integration::server::{Server, run};
use slipway_integration::{PATIENCE, Sandbox, until};

use crate::notifications::{Receiver, ask};
use crate::prices::listed;
use crate::{ROOT, server};

/// These change nothing, so they are repeated until the cluster has caught up with the page.
const READS: [&str; 6] = [" get ", " explain ", " status", " plan", " savings", " history "];
/// With `UPDATE_DOCS`, how long a read is given to settle.
const SETTLING: Duration = Duration::from_secs(15);

/// What differs from run to run.
static VOLATILE: LazyLock<Regex> = LazyLock::new(|| {
    let patterns = [
        r"\b(i|agent)-[0-9a-f]{5,}",
        r"-[a-z0-9]{8,10}-[a-z0-9]{5}\b",
        r"(\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d(\.\d+)?Z?",
        r"\b(\d+(\.\d+)? ?(ms|µs|s|m|h))+\b",
        r"[█·]{20,}",
        r"\|-[-|]+",
        r"\b(met|MISSED)\b",
    ];
    Regex::new(&patterns.join("|")).unwrap()
});

fn gist(output: &str) -> Vec<String> {
    let steady = VOLATILE.replace_all(output.trim(), "*");
    let mut lines: Vec<_> =
        steady.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
    lines.sort();
    lines
}

fn blocks<'p>(page: &'p str, language: &str) -> Vec<&'p str> {
    let starts = page.split(&format!("```{language}\n")).skip(1).collect::<Vec<_>>();
    starts.into_iter().map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// Someone who follows a page in a shell.
struct Reader<'a> {
    host: &'a Host,
    server: &'a Server,
    sandbox: Option<&'a Sandbox>,
}

impl Reader<'_> {
    fn of_server<'a>(host: &'a Host, server: &'a Server) -> Reader<'a> {
        Reader { host, server, sandbox: None }
    }

    fn of(sandbox: &Sandbox) -> Reader<'_> {
        Reader { host: &sandbox.host, server: &sandbox.server, sandbox: Some(sandbox) }
    }

    /// Returns the page.
    fn follow(&self, page: &str) -> String {
        let path = format!("{ROOT}/docs/{page}.md");
        let mut text = std::fs::read_to_string(&path).unwrap();
        for block in blocks(&text, "yaml") {
            if let Some((file, content)) =
                block.strip_prefix("# ").and_then(|rest| rest.split_once(".yaml\n"))
            {
                self.host.write(&format!("{file}.yaml"), content);
            }
        }
        let sessions: Vec<String> = blocks(&text, "console").into_iter().map(str::to_owned).collect();
        assert!(!sessions.is_empty(), "{page} has no example");
        for session in sessions {
            let real = self.replay(&session);
            if real != session {
                text = text.replace(&session, &real);
                std::fs::write(&path, &text).unwrap();
            }
        }
        text
    }

    /// Returns the session as it should be, which differs only with `UPDATE_DOCS`.
    fn replay(&self, session: &str) -> String {
        let may_update = std::env::var_os("UPDATE_DOCS").is_some();
        let mut real = String::new();
        for step in format!("\n{}", session.trim_end()).split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let is_read = READS.iter().any(|verb| command.contains(verb));
            let deadline = Instant::now() + if may_update { SETTLING } else { PATIENCE };
            let mut printed = self.run(command);
            while is_read && gist(&printed) != gist(expected) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(300));
                printed = self.run(command);
            }
            let is_right = gist(&printed) == gist(expected);
            assert!(is_right || may_update, "`{command}` printed:\n{printed}\nand the page has:\n{expected}");
            let output = if is_right { expected } else { &printed };
            real += format!("$ {command}\n{output}").trim_end();
            real.push('\n');
        }
        real
    }

    fn run(&self, command: &str) -> String {
        let folders = [binary(), tool("kubectl")].map(|path| path.parent().unwrap().display().to_string());
        let mut shell = self.host.command("bash");
        shell.envs(self.server.environment()).env("PATH", format!("{}:/usr/bin:/bin", folders.join(":")));
        shell.env("SLIPWAY_TOOLS", std::env::var_os("SLIPWAY_TOOLS").unwrap());
        // No AWS call may leave the machine, whatever a page says.
        shell.env(
            "AWS_ENDPOINT_URL",
            self.sandbox.map_or("http://127.0.0.1:1", |sandbox| &sandbox.aws().proxy.url),
        );
        shell.envs(self.sandbox.map(|sandbox| ("KUBECONFIG", &sandbox.kubernetes.kubeconfig)));
        let command = command.replace("localhost:7447", &self.server.address);
        // The simulator and the benchmarks have been built already.
        let script = format!("make() {{ slipway-$1 ${{2#ARGS=}}; }}; exec 2>&1; {command}");
        let printed = run(shell.args(["-c", &script]), b"").stdout;
        if let Some(sandbox) = self.sandbox
            && command.starts_with("slipway apply")
        {
            sandbox.await_agents();
        }
        Vec::from_iter(printed.lines().map(str::trim_end)).join("\n")
    }
}

/// The empty Auto Scaling group `general`, of m5.xlarge, and the namespace `shop` with the webhook's label.
fn cluster() -> Sandbox {
    let sandbox = Sandbox::with_aws();
    sandbox.aws().create_group_in_subnet("general", "m5.xlarge");
    sandbox.kubernetes.create(namespace("shop", true));
    sandbox
}

fn general() -> String {
    spec("NodeGroup", "general", "autoScalingGroup: general, maxSize: 10, pricePerHour: 0.192")
}

#[test]
fn the_examples_that_need_only_a_server() {
    for page in ["cli", "api", "specs", "flags", "simulator"] {
        let (host, _postgres, server) = server(false, &[]);
        if page == "api" {
            server.cli_with("apply --cluster staging -f -", general()).ok();
        }
        Reader::of_server(&host, &server).follow(page);
    }
    for page in ["operations", "console"] {
        let (host, _postgres, server) = server(true, &[]);
        Reader::of_server(&host, &server).follow(page);
    }
}

#[test]
fn the_benchmarks_example() {
    let (host, _postgres, server) = server(false, &[]);
    Reader::of_server(&host, &server).follow("benchmarks");
}

#[test]
fn the_notifications_example() {
    let (host, _postgres, server) =
        server(false, &["--secrets-dir=.", "--console-url=https://slipway.example.com"]);
    let slack = Receiver::start(&[]);
    host.write("releases", &slack.url);
    ask(&server, "default", 1..2);
    let page = Reader::of_server(&host, &server).follow("notifications");
    ask(&server, "default", 2..3);
    let message = slack.await_posts(1)[0].body["text"].as_str().unwrap().replace("&amp;", "&");
    assert_eq!(blocks(&page, "text")[0].trim(), message);
}

#[test]
fn the_gate_and_canary_examples() {
    let sandbox = cluster();
    let _agents = [
        sandbox.agent("scheduler", &sandbox.gate_flags()),
        sandbox.agent("canary", "--image example.com/slipway:0.2.0"),
    ];
    sandbox.install_webhook();
    for name in ["a", "b"] {
        sandbox.add_node(node(name, "4", json!({})));
    }
    sandbox.kubernetes.patch(
        "Namespace",
        "shop",
        json!({"metadata": {"labels": {"slipway.dev/gate": null}}}),
    );
    Reader::of(&sandbox).follow("gate");
    Reader::of(&sandbox).follow("canary");
}

#[test]
fn the_autoscaler_and_interruptions_examples() {
    let sandbox = cluster();
    let queue = sandbox.aws().deploy_interruption_queue();
    let _agent = sandbox.agent("autoscaler", &format!("--interruption-queue {queue}"));
    sandbox.kubernetes.create(deployment("shop", "web", 3, "1500m", json!({})));
    sandbox
        .kubernetes
        .await_pods("web", 3, |pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable");
    Reader::of(&sandbox).follow("autoscaler");

    let pods = sandbox.kubernetes.await_running("web", 3);
    let hosts: Vec<&str> = pods.iter().map(|pod| pod["spec"]["nodeName"].as_str().unwrap()).collect();
    let fuller = hosts.iter().find(|host| hosts.iter().filter(|other| other == host).count() == 2).unwrap();
    sandbox.aws().warn_of_interruption(fuller);
    until("the node has gone", || sandbox.kubernetes.get("Node", fuller).is_null());
    Reader::of(&sandbox).follow("interruptions");
}

#[test]
fn the_costs_and_moves_examples() {
    let sandbox = cluster();
    let kubernetes = &sandbox.kubernetes;
    sandbox.aws().proxy.faults.lock().always.insert("GetProducts".into(), listed("m5.xlarge", "0.192"));
    sandbox.aws().set_desired("general", 3);
    until("the nodes have joined", || {
        kubernetes.list("Node", "", "").iter().filter(|node| node["spec"]["taints"].is_null()).count() == 3
    });
    kubernetes.create(deployment("shop", "web", 6, "1100m", json!({})));
    kubernetes.await_running("web", 6);
    Reader::of(&sandbox).follow("costs");

    sandbox.server.apply(&[general()]);
    let _agent = sandbox.agent("autoscaler", "");
    Reader::of(&sandbox).follow("moves");
}

#[test]
fn the_fleets_example() {
    let sandbox = cluster();
    let _agent = sandbox.agent("autoscaler", "");
    let large = sandbox.kubernetes.create(pod("shop", "large", "7", json!({})));
    sandbox
        .kubernetes
        .await_pods(name(&large), 1, |pod| pod["status"]["conditions"][0]["reason"] == "Unschedulable");
    Reader::of(&sandbox).follow("fleets");
}

#[test]
fn the_shapes_example() {
    let sandbox = cluster();
    let _agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[general()]);
    let labelled = json!({"metadata": {"labels": {"pool": "batch"}}});
    sandbox.machines.set_boot("general", Boot { node: labelled, ..Boot::default() });
    sandbox.kubernetes.create(pod("shop", "report", "1", json!({"nodeSelector": {"pool": "batch"}})));
    Reader::of(&sandbox).follow("shapes");
}

#[test]
fn the_observability_and_architecture_examples() {
    let sandbox = cluster();
    let _agents = [sandbox.agent("scheduler", &sandbox.gate_flags()), sandbox.agent("autoscaler", "")];
    sandbox.install_webhook();
    sandbox.apply(&[
        general(),
        spec("Check", "sign-off", "external: {}"),
        spec("Gate", "shop", "namespaces: [shop], checks: [sign-off]"),
    ]);
    sandbox.kubernetes.create(workload("StatefulSet", "shop", "web", 1, template("web", "1", json!({}))));
    Reader::of(&sandbox).follow("observability");
    Reader::of(&sandbox).follow("architecture");
}
