//! A sandbox with two replicas of the server and of each agent, and balancers in front of them.

use std::time::Duration;

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde_json::json;

use crate::host::free_port;
use crate::objects::{namespace, spec};
use crate::relay::{Balancer, WatchProxy};
use crate::server::{Output, Server, run};
use crate::silencer::Silencer;
use crate::{AgentProcess, Sandbox};

pub const GROUPS: [&str; 2] = ["small", "large"];
pub const INSTANCE_TYPES: [&str; 2] = ["m5.xlarge", "m5.2xlarge"];
pub const MAX_SIZE: i32 = 8;
pub const NAMESPACE: &str = "shop";
pub const KINDS: [&str; 3] = ["scheduler", "autoscaler", "canary"];

/// The way by which Slipway's processes reach a peer.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    ApiServer,
    Postgres,
    Server,
    Aws,
}

impl Link {
    pub const ALL: [Link; 4] = [Link::ApiServer, Link::Postgres, Link::Server, Link::Aws];
}

pub struct Replica {
    pub kind: &'static str,
    flags: String,
    /// `None` while a fault keeps it down.
    pub agent: Mutex<Option<AgentProcess>>,
}

pub struct Stage {
    // Dropped in this order.
    pub replicas: Vec<Replica>,
    servers: [Server; 2],
    /// In the order of `Link::ALL`.
    links: [Silencer; 4],
    pub(super) streams: Balancer,
    pub(super) watches: WatchProxy,
    _services: [Balancer; 2],
    server_url: String,
    pub sandbox: Sandbox,
}

impl Stage {
    pub fn start() -> Stage {
        let sandbox = Sandbox::with_aws();
        let aws = sandbox.aws();
        for (name, instance_type) in GROUPS.into_iter().zip(INSTANCE_TYPES) {
            let template = aws.launch_template(name, instance_type);
            aws.custom_group(name, |group| {
                group.launch_template(template).new_instances_protected_from_scale_in(true)
            });
        }
        // Long enough for the checker to see what ran on an instance that has gone.
        sandbox.machines.set_linger(Duration::from_secs(3));

        let queue = aws.deploy_interruption_queue();
        let addresses = || [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
        let (extenders, webhooks, [server, _]) = (addresses(), addresses(), addresses());
        let replicas = (0..2).flat_map(|n| {
            let gate = format!("--extender-listen {} --webhook-listen {}", extenders[n], webhooks[n]);
            [
                ("scheduler", gate),
                ("autoscaler", format!("--interruption-queue {queue}")),
                ("canary", "--image slipway:1".into()),
            ]
        });
        let (watches, postgres) = (WatchProxy::start(&sandbox.kubernetes.api), &sandbox.postgres);
        let links = [&watches.url, &postgres.address(), &server, &aws.proxy.url]
            .map(|peer| Silencer::start(peer.trim_start_matches("http://")));
        let database = postgres.url().replace(&postgres.address(), &links[Link::Postgres as usize].address);
        let servers =
            [(); 2].map(|()| Server::new(&sandbox.host, postgres, true, &[]).with_database(&database));
        for server in &servers {
            server.start();
        }
        let stage = Stage {
            replicas: replicas
                .map(|(kind, flags)| Replica { kind, flags, agent: Mutex::default() })
                .collect(),
            streams: Balancer::start(&server, servers.iter().map(|server| server.address.clone()).collect()),
            watches,
            _services: [
                Balancer::start(&sandbox.extender, extenders.into()),
                Balancer::start(&sandbox.webhook, webhooks.into()),
            ],
            server_url: format!("https://{server}"),
            servers,
            links,
            sandbox,
        };
        let agents: Vec<_> = stage.replicas.iter().map(|replica| stage.spawn(replica)).collect();
        for (replica, agent) in stage.replicas.iter().zip(agents) {
            *replica.agent.lock() = Some(agent.ready());
        }
        stage.configure();
        stage.sandbox.server.stop(Signal::SIGTERM);
        stage
    }

    fn configure(&self) {
        let sandbox = &self.sandbox;
        sandbox.start_permit_scheduler("slipway");
        sandbox.install_webhook();
        sandbox.kubernetes.create(namespace(NAMESPACE, true));
        let budget = json!({"maxUnavailable": 1, "selector": {"matchLabels": {"app": "gated-0"}}});
        sandbox.kubernetes.create(json!({"kind": "PodDisruptionBudget", "metadata": {"name": "gated-0", "namespace": NAMESPACE}, "spec": budget}));
        let timers = "scaleUp: {initialBackoff: 3s, maxBackoff: 5s}, drain: {settleTime: 1s, maxEvictionTime: 10s}, \
            scaleDown: {unneededTime: 2s, delayAfterAdd: 2s, delayAfterFailure: 2s, utilizationThreshold: 0.8}, \
            disruption: {consolidate: true, replaceOutdated: true, maxNodeAge: 3m, surge: true, budgets: [{nodes: 2}]}";
        let groups = GROUPS
            .map(|name| spec("NodeGroup", name, &format!("autoScalingGroup: {name}, maxSize: {MAX_SIZE}")));
        let rest = [
            spec("Autoscaler", "default", timers),
            spec("Check", "sign-off", "external: {}"),
            spec("Gate", NAMESPACE, &format!("namespaces: [{NAMESPACE}], checks: [sign-off]")),
            spec("Canary", "canary", "interval: 2s"),
        ];
        sandbox.apply(&[groups.as_slice(), &rest].concat());
    }

    pub fn spawn(&self, replica: &Replica) -> AgentProcess {
        let address = |link| &self.link(link).address;
        let flags =
            format!("{} --lease-duration 5s --server https://{}", replica.flags, address(Link::Server));
        let kubeconfig = self.sandbox.kubernetes.account(
            "kube-system",
            &format!("slipway-{}", replica.kind),
            &format!("http://{}", address(Link::ApiServer)),
        );
        self.sandbox.spawn_agent_with(replica.kind, &flags, |command| {
            command
                .env("KUBECONFIG", kubeconfig)
                .env("AWS_ENDPOINT_URL", format!("http://{}", address(Link::Aws)));
        })
    }

    pub(super) fn link(&self, link: Link) -> &Silencer {
        &self.links[link as usize]
    }

    /// As a kubelet would. An agent ends by itself only when it starts while the API server is down.
    pub fn revive(&self) {
        self.sandbox.revive_permit_scheduler("slipway");
        for replica in &self.replicas {
            let mut agent = replica.agent.lock();
            if let Some(ended) = agent.as_ref().filter(|agent| agent.process.exit_status().is_some()) {
                let log = ended.process.log();
                assert!(log.contains("cannot read the namespace kube-system"), "an agent ended:\n{log}");
                *agent = Some(self.spawn(replica));
            }
        }
    }

    pub fn servers(&self) -> [&Server; 2] {
        self.servers.each_ref()
    }

    /// The CLI, through the balancer. It shares no link with the agents.
    pub fn cli(&self, arguments: &str, input: &str) -> Output {
        run(self.sandbox.server.command(arguments).env("SLIPWAY_SERVER", &self.server_url), input.as_bytes())
    }
}
