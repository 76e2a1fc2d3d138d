//! The commands that keep running.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand, ValueEnum};
use slipway_core::import::{ListedGroup, parse_discovery, parse_nodes_flag};

use super::{duration, namespace_name};

#[derive(Args)]
pub struct Telemetry {
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "ADDR")]
    pub metrics_listen: Option<SocketAddr>,
    /// What to log, such as `info` or `info,slipway_autoscaler=debug`
    #[arg(long, value_name = "FILTER", default_value = "info,aws_config=warn,sqlx=warn")]
    pub log: String,
    /// How to write logs
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Server {
    /// postgres://user:password@host:5432/database
    #[arg(long, value_name = "URL")]
    pub database_url: String,
    /// The most connections that this replica opens to Postgres
    #[arg(long, value_name = "N", default_value_t = slipway_server::DEFAULT_CONNECTIONS, value_parser = clap::value_parser!(u32).range(2..=1000))]
    pub database_connections: u32,
    /// Serve gRPC here
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7447")]
    pub listen: SocketAddr,
    /// Serve the web console here, with the same certificate and tokens
    #[arg(long, value_name = "ADDR")]
    pub console_listen: Option<SocketAddr>,
    /// Where people reach the console, such as https://slipway.example.com; notifications link to it
    #[arg(long, value_name = "URL", value_parser = slipway_server::parse_console_url)]
    pub console_url: Option<url::Url>,
    /// Serve the console without TLS, behind a proxy that adds it. It still asks for a token
    #[arg(long, requires = "console_listen")]
    pub console_plain_http: bool,
    /// Serve without TLS and without tokens: anyone who can connect is an admin
    #[arg(long)]
    pub insecure: bool,
    /// The PEM certificate chain; reloaded when it changes
    #[arg(long, value_name = "PATH", requires = "tls_key_file")]
    pub tls_cert_file: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "PATH", requires = "tls_cert_file")]
    pub tls_key_file: Option<PathBuf>,
    /// A file with a secret of your own, which becomes the admin token `first-admin`
    #[arg(long, value_name = "PATH")]
    pub admin_token_file: Option<PathBuf>,
    /// A folder with the files that Notifiers name in urlFromSecret; read at each delivery
    #[arg(long, value_name = "DIR")]
    pub secrets_dir: Option<PathBuf>,
    /// How long a revision and its runs outlive their last pod
    #[arg(long, value_name = "DURATION", default_value = "720h", value_parser = duration)]
    pub run_retention: Duration,
    /// How long decisions are kept
    #[arg(long, value_name = "DURATION", default_value = "168h", value_parser = duration)]
    pub decision_retention: Duration,
    /// How far back a stream can resume without a new snapshot
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = duration)]
    pub change_retention: Duration,
    #[command(flatten)]
    pub telemetry: Telemetry,
}

#[derive(Subcommand)]
pub enum AgentCommand {
    /// Hold pods until their checks pass
    Scheduler(Scheduler),
    /// Grow, drain and shrink Auto Scaling groups
    Autoscaler(Autoscaler),
    /// Keep the canary DaemonSets, and give each node a verdict
    Canary(Canary),
}

#[derive(Args)]
pub struct AgentFlags {
    /// Where the agent keeps its Lease and its state
    #[arg(long, value_name = "NS", default_value = super::DEFAULT_NAMESPACE, value_parser = namespace_name)]
    pub namespace: String,
    /// Act only while holding the Lease. Turn it off only with a single replica
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    pub leader_elect: bool,
    /// How long after a leader's last renewal another may take over
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration)]
    pub lease_duration: Duration,
    #[command(flatten)]
    pub telemetry: Telemetry,
}

/// The scheduler agent and the autoscaler must be given the same.
#[derive(Args, Default)]
pub struct GateScope {
    /// The schedulerName values that mean the permit hold
    #[arg(long, value_name = "NAME", default_value = "slipway", value_delimiter = ',')]
    pub scheduler_name: Vec<String>,
    /// Namespaces that are never held, besides kube-system, the agent's own and each Canary's
    #[arg(long, value_name = "NS", value_delimiter = ',', value_parser = namespace_name)]
    pub exempt_namespace: Vec<String>,
}

#[derive(Args)]
pub struct Scheduler {
    /// Serve the permit scheduler's extender on this loopback address
    #[arg(long, value_name = "ADDR")]
    pub extender_listen: Option<SocketAddr>,
    /// Serve the admission webhook here, at /mutate
    #[arg(long, value_name = "ADDR", requires_all = ["webhook_cert_file", "webhook_key_file"])]
    pub webhook_listen: Option<SocketAddr>,
    /// The webhook's PEM certificate chain; reloaded when it changes
    #[arg(long, value_name = "PATH")]
    pub webhook_cert_file: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "PATH")]
    pub webhook_key_file: Option<PathBuf>,
    /// How long a bind call waits before the scheduler is told to try again; keep it below the extender's httpTimeout
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub bind_timeout: Duration,
    /// A pod held for longer than this keeps no room on a node
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = duration)]
    pub reservation_limit: Duration,
    #[command(flatten)]
    pub scope: GateScope,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Args)]
pub struct Autoscaler {
    /// Also take groups from this ConfigMap in the agent's namespace
    #[arg(long, value_name = "NAME")]
    pub configmap: Option<String>,
    /// Also manage this group; may be repeated
    #[arg(long, value_name = "MIN:MAX:ASG", value_parser = parse_nodes_flag)]
    pub nodes: Vec<ListedGroup>,
    /// Also manage the groups that have all of these tags: asg:tag=KEY,KEY=VALUE
    #[arg(long, value_name = "FILTER", value_parser = |text: &str| parse_discovery(text).map(Tags))]
    pub node_group_auto_discovery: Vec<Tags>,
    /// How often AWS and the ConfigMap are read while nothing is in flight
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration)]
    pub scan_interval: Duration,
    /// An IAM role to assume for every AWS call
    #[arg(long, value_name = "ARN")]
    pub aws_assume_role_arn: Option<String>,
    /// Run even where no AWS region is configured; a NodeGroup then raises an alert
    #[arg(long)]
    pub start_without_region: bool,
    /// The SQS queue on which AWS announces Spot interruptions, maintenance and terminations
    #[arg(long, value_name = "URL", value_parser = queue_url)]
    pub interruption_queue: Option<String>,
    #[command(flatten)]
    pub scope: GateScope,
    #[command(flatten)]
    pub agent: AgentFlags,
}

fn queue_url(text: &str) -> Result<String, String> {
    if text.starts_with("https://") || text.starts_with("http://") {
        Ok(text.to_owned())
    } else {
        Err("give the queue's URL, such as https://sqs.eu-west-1.amazonaws.com/111122223333/slipway"
            .to_owned())
    }
}

#[derive(Clone)]
pub struct Tags(pub slipway_core::cloud::TagFilter);

#[derive(Args)]
pub struct Canary {
    /// The image for a Canary that names none [default: that of the agent's own pod]
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    #[command(flatten)]
    pub agent: AgentFlags,
}

#[derive(Args)]
pub struct Probe {
    /// Serve HTTP here
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    pub listen: SocketAddr,
    /// The node's name, given in every answer
    #[arg(long, value_name = "NAME")]
    pub node_name: String,
    /// A name that must resolve; may be repeated
    #[arg(long, value_name = "NAME")]
    pub dns: Vec<String>,
    /// An address that must accept a connection; may be repeated
    #[arg(long, value_name = "HOST:PORT")]
    pub tcp: Vec<String>,
    /// A URL that must answer with a status below 400; may be repeated
    #[arg(long, value_name = "URL")]
    pub http: Vec<String>,
    /// The limit for each target
    #[arg(long, value_name = "DURATION", default_value = "3s", value_parser = duration)]
    pub timeout: Duration,
}

#[derive(Subcommand)]
pub enum ChartCommand {
    /// Make the installation's certificates, passwords and tokens, and renew them
    Keep(Box<Keeper>),
    /// Wait for the server, and make the objects that the chart owns equal to those of a file
    Specs {
        /// A JSON array of objects, which may be empty
        #[arg(short, long = "filename", value_name = "FILE")]
        file: PathBuf,
    },
}

#[derive(Args)]
pub struct Keeper {
    /// Where the Secrets are
    #[arg(long, value_name = "NS", value_parser = namespace_name)]
    pub namespace: String,
    /// Of certificates and tokens; each is renewed after two thirds of it
    #[arg(long, value_name = "DURATION", default_value = "8760h", value_parser = duration)]
    pub lifetime: Duration,
    /// Write the admin token and the CA here
    #[arg(long, value_name = "DIR")]
    pub folder: PathBuf,
    /// The Secret with the server's first admin token
    #[arg(long, value_name = "NAME")]
    pub admin_secret: String,
    /// Make that Secret
    #[arg(long)]
    pub make_admin_secret: bool,
    /// The Secret with the CA of the server's certificate [default: the system's CAs]
    #[arg(long, value_name = "NAME")]
    pub trust_secret: Option<String>,
    /// Make this Secret, with a password and a URL for the bundled Postgres
    #[arg(long, value_name = "NAME", requires = "postgres_host")]
    pub postgres_secret: Option<String>,
    /// The host in that URL
    #[arg(long, value_name = "HOST")]
    pub postgres_host: Option<String>,
    /// Make this Secret, with the server's certificate
    #[arg(long, value_name = "NAME", requires = "server_host")]
    pub server_secret: Option<String>,
    /// The names and addresses in that certificate
    #[arg(long, value_name = "HOST", value_delimiter = ',')]
    pub server_host: Vec<String>,
    /// Make this Secret, with the webhook's certificate, and give the webhook its CA
    #[arg(long, value_name = "NAME")]
    pub webhook_secret: Option<String>,
    /// Make this Secret, with the agents' token
    #[arg(long, value_name = "NAME")]
    pub agent_secret: Option<String>,
    /// Make this Secret, with a deployer's token
    #[arg(long, value_name = "NAME")]
    pub deployer_secret: Option<String>,
    #[command(flatten)]
    pub telemetry: Telemetry,
}
