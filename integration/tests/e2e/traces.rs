//! Traces, as an OTLP collector receives them.

use std::collections::BTreeSet;
use std::sync::Arc;

use nix::sys::signal::Signal;
use opentelemetry_proto::tonic::collector::trace::v1::trace_service_server::{
    TraceService, TraceServiceServer,
};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use parking_lot::Mutex;
use serde_json::json;
use slipway_integration::host::{Task, block_on};
use slipway_integration::objects::{deployment, merged, name, namespace, spec};
use slipway_integration::server::{Server, run};
use slipway_integration::{AgentProcess, Sandbox, eventually, until};

use crate::scale_up::group;

const PIPELINE: &str = "00-0123456789abcdef0123456789abcdef-1122334455667788-01";

/// An OTLP receiver. It keeps each span with the name of its service.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<(String, Span)>>>);

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        request: tonic::Request<ExportTraceServiceRequest>,
    ) -> Result<tonic::Response<ExportTraceServiceResponse>, tonic::Status> {
        for batch in request.into_inner().resource_spans {
            let name = batch
                .resource
                .unwrap()
                .attributes
                .into_iter()
                .find(|attribute| attribute.key == "service.name");
            let Some(Value::StringValue(service)) = name.unwrap().value.unwrap().value else {
                panic!("a service has no name")
            };
            self.0.lock().extend(
                batch
                    .scope_spans
                    .into_iter()
                    .flat_map(|scope| scope.spans)
                    .map(|span| (service.clone(), span)),
            );
        }
        Ok(tonic::Response::new(Default::default()))
    }
}

impl Collector {
    /// Each span as `parent > name (service)`, for the spans of the trace that `within` picks.
    fn edges(&self, within: impl Fn(&Span) -> bool) -> BTreeSet<String> {
        let spans = self.0.lock();
        let traces: Vec<_> =
            spans.iter().filter(|(_, span)| within(span)).map(|(_, span)| &span.trace_id).collect();
        let name_of = |id: &Vec<u8>| {
            spans.iter().find(|(_, span)| span.span_id == *id).map_or_else(
                || id.iter().map(|byte| format!("{byte:02x}")).collect(),
                |(_, span)| span.name.clone(),
            )
        };
        let edge = |(service, span): &(String, Span)| {
            format!(
                "{} > {} ({})",
                name_of(&span.parent_span_id),
                span.name,
                service.trim_start_matches("slipway-")
            )
        };
        spans.iter().filter(|(_, span)| traces.contains(&&span.trace_id)).map(edge).collect()
    }

    #[track_caller]
    fn await_edges(&self, within: impl Fn(&Span) -> bool, expected: &[&str]) {
        eventually(
            "the trace is whole",
            || self.edges(&within),
            |edges| expected.iter().all(|edge| edges.contains(*edge)),
        );
    }
}

type Variables = [(&'static str, String); 3];

/// A sandbox whose processes send their spans to one collector, some by gRPC and some by HTTP.
struct Traced {
    sandbox: Sandbox,
    collector: Collector,
    by_grpc: Variables,
    by_http: Variables,
    /// It also answers any other path with 200.
    http_url: String,
    _listeners: [Task; 2],
}

impl Traced {
    fn start() -> Traced {
        let collector = Collector::default();
        let listener = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let grpc_url = format!("http://{}", listener.local_addr().unwrap());
        let grpc =
            tonic::transport::Server::builder().add_service(TraceServiceServer::new(collector.clone()));
        let grpc = Task::spawn(async {
            grpc.serve_with_incoming(tokio_stream::wrappers::TcpListenerStream::new(listener)).await.unwrap()
        });
        let receiver = collector.clone();
        let receive = async move |body: axum::body::Bytes| {
            drop(receiver.export(tonic::Request::new(prost::Message::decode(body).unwrap())).await)
        };
        let (http, http_url) = Task::serve(
            axum::Router::new().route("/v1/traces", axum::routing::post(receive)).fallback(async || "ok"),
        );
        let otel = |protocol, url: &str| {
            [
                ("OTEL_EXPORTER_OTLP_PROTOCOL", protocol),
                ("OTEL_EXPORTER_OTLP_ENDPOINT", url),
                ("OTEL_BSP_SCHEDULE_DELAY", "50"),
            ]
            .map(|(name, value)| (name, value.to_owned()))
        };
        let (by_grpc, by_http) = (otel("grpc", &grpc_url), otel("http/protobuf", &http_url));

        let sandbox = Sandbox::with_aws();
        sandbox.server.stop(Signal::SIGTERM);
        sandbox.server.variables.lock().extend(by_grpc.clone());
        sandbox.server.start();
        sandbox.aws().create_group("main", "m5.xlarge");
        Traced { sandbox, collector, by_grpc, by_http, http_url, _listeners: [grpc, http] }
    }

    fn agent(&self, kind: &str) -> AgentProcess {
        let (flags, variables) = match kind {
            "scheduler" => (format!("{} --leader-elect=false", self.sandbox.gate_flags()), &self.by_grpc),
            "canary" => ("--image slipway:1".to_owned(), &self.by_grpc),
            _ => (String::new(), &self.by_http),
        };
        self.sandbox.spawn_agent_with(kind, &flags, |command| _ = command.envs(variables.clone())).ready()
    }

    /// Gates the namespace `shop`, and rolls `web` out in it, with the pipeline's trace as its parent.
    fn roll_out_web(&self) {
        let kubernetes = &self.sandbox.kubernetes;
        self.sandbox.start_permit_scheduler("slipway");
        self.sandbox.apply(&[
            spec("Check", "smoke", &format!("http: {{url: '{}'}}", self.http_url)),
            spec("Check", "sign-off", "external: {}"),
            spec("Gate", "shop", "namespaces: [shop], checks: [smoke, sign-off]"),
        ]);
        kubernetes.create(namespace("shop", false));
        let from_pipeline = json!({"metadata": {"annotations": {"traceparent": PIPELINE}}});
        kubernetes.create(merged(
            deployment("shop", "web", 2, "1", json!({"schedulerName": "slipway"})),
            from_pipeline,
        ));
        kubernetes.await_held("web", 2, "waiting for sign-off");
    }

    #[track_caller]
    fn await_span(&self, name: &str) -> Span {
        let find = || {
            let spans = self.collector.0.lock();
            spans.iter().map(|(_, span)| span).find(|span| span.name == name && is_of_pipeline(span)).cloned()
        };
        eventually(&format!("the span {name} has been sent"), find, Option::is_some).unwrap()
    }
}

fn is_of_pipeline(span: &Span) -> bool {
    span.trace_id.starts_with(&[0x01, 0x23, 0x45, 0x67])
}

#[test]
fn an_apply_is_traced_from_the_cli_to_each_agent() {
    let traced = Traced::start();
    let _agents = ["scheduler", "autoscaler", "canary"].map(|kind| traced.agent(kind));
    let (server, collector) = (&traced.sandbox.server, &traced.collector);
    let canary = spec("Canary", "canary", "interval: 200ms");
    run(server.command("apply -f -").envs(traced.by_http.clone()), canary.as_bytes()).ok();
    collector.await_edges(
        |span| span.name == "slipway apply",
        &[
            " > slipway apply (cli)",
            "slipway apply > apply (server)",
            "apply > take config (scheduler)",
            "apply > take config (autoscaler)",
            "apply > take config (canary)",
        ],
    );
    collector.await_edges(|span| span.name == "Created", &[" > Created (canary)"]);
}

#[test]
fn one_trace_spans_all_three_agents_and_survives_a_restart_mid_hold() {
    let traced = Traced::start();
    let Traced { sandbox, collector, .. } = &traced;
    let [scheduler, _canary] = ["scheduler", "canary"].map(|kind| traced.agent(kind));
    sandbox.apply(&[group("main", ""), spec("Canary", "canary", "interval: 200ms")]);
    traced.roll_out_web();
    traced.await_span("check attempt");
    // An autoscaler that already ran could see the pods, and buy, before the server has stored the revision.
    let _autoscaler = traced.agent("autoscaler");
    traced.await_span("canary proof");
    assert!(scheduler.process.log().contains(&format!("\"trace_id\":\"{}\"", &PIPELINE[3..35])));

    scheduler.process.stop(Signal::SIGKILL);
    let _scheduler = traced.agent("scheduler");
    let explain = format!("explain pod {} -n shop", name(&sandbox.kubernetes.pods("web")[0]));
    sandbox.await_output(&explain, "The pod is held");
    sandbox.server.cli("approve sign-off -n shop --workload web --version 1").ok();
    sandbox.kubernetes.await_running("web", 2);
    collector.await_edges(
        is_of_pipeline,
        &[
            "1122334455667788 > revision (scheduler)",
            "revision > hold (scheduler)",
            "revision > check attempt (scheduler)",
            "revision > scale-up (autoscaler)",
            "scale-up > SetDesiredCapacity (autoscaler)",
            "scale-up > node boot (autoscaler)",
            "scale-up > canary proof (canary)",
            "revision > bind (scheduler)",
        ],
    );
    let [hold, scale_up, boot] = ["hold", "scale-up", "node boot"].map(|name| traced.await_span(name));
    assert!(hold.start_time_unix_nano < scale_up.start_time_unix_nano);
    assert!(boot.end_time_unix_nano < hold.end_time_unix_nano);

    let explained = sandbox.await_output(&explain, "bind web");
    for step in ["hold", "check sign-off", "scaleup main", "boot i-", "proof i-", "█"] {
        assert!(explained.contains(step), "{step} is missing from {explained}");
    }
}

#[test]
fn a_scale_up_links_the_revisions_that_it_serves_and_says_what_it_passed_over() {
    let traced = Traced::start();
    let sandbox = &traced.sandbox;
    let _scheduler = traced.agent("scheduler");
    sandbox.aws().create_group("tainted", "m5.xlarge");
    let tainted =
        "autoScalingGroup: tainted, maxSize: 1, template: {taints: [{key: dedicated, effect: NoSchedule}]}";
    sandbox.apply(&[group("main", ""), spec("NodeGroup", "tainted", tainted)]);
    // Both revisions are there before the autoscaler looks, so one scale-up serves them.
    traced.roll_out_web();
    sandbox.kubernetes.create(deployment("shop", "api", 1, "1", json!({"schedulerName": "slipway"})));
    sandbox.kubernetes.await_held("api", 1, "waiting for sign-off");
    let _autoscaler = traced.agent("autoscaler");

    let scale_up = traced.await_span("scale-up");
    assert_eq!(scale_up.links.len(), 1);
    let attributes = format!("{:?}", scale_up.attributes);
    for part in ["shop/web-", "passedOver.tainted", "the taint dedicated"] {
        assert!(attributes.contains(part), "{part} is missing from {attributes}");
    }
}

#[test]
fn a_drain_is_a_trace_of_its_own() {
    let traced = Traced::start();
    let Traced { sandbox, collector, .. } = &traced;
    let _autoscaler = traced.agent("autoscaler");
    sandbox.apply(&[group("main", "minSize: 1")]);
    until("the node has joined", || sandbox.server.json("get nodegroups main")["status"]["ready"] == 1);
    sandbox.server.cli(&format!("drain {}", name(&sandbox.kubernetes.list("Node", "", "")[0]))).ok();
    collector.await_edges(
        |span| span.name == "drain",
        &[" > drain (autoscaler)", "drain > TerminateInstanceInAutoScalingGroup (autoscaler)"],
    );
}

#[test]
fn a_collector_that_never_answers_holds_nothing_up() {
    let (host, postgres, first) = crate::server(false, &[]);
    let (_silent, url) = Task::serve(axum::Router::new().fallback(std::future::pending::<()>));
    // An export that anything waited for would outlast the test's patience.
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", url),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000".into()),
        ("OTEL_BSP_SCHEDULE_DELAY", "1".into()),
    ];
    let server = Server::new(&host, &postgres, false, &[]);
    server.variables.lock().extend(variables.clone());
    server.start();
    for name in ["a", "b", "c"] {
        let file = host.write("check.yaml", spec("Check", name, "external: {}"));
        let apply = host.spawn("apply", server.command(&format!("apply -f {file}")).envs(variables.clone()));
        assert!(eventually("the command ends", || apply.exit_status(), Option::is_some).unwrap().success());
    }
    assert_eq!(first.items("get checks").len(), 3);
    assert!(server.stop(Signal::SIGTERM).success());
}
