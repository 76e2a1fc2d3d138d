//! The commands that operators and pipelines run.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use slipway_core::gate::Milestone;
use slipway_core::spec::Kind;

use super::{duration, namespace_name, object_name};

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Create or change objects, all of them or none
    Apply {
        #[command(flatten)]
        files: Files,
        #[command(flatten)]
        prune: Prune,
        /// Check and report, and store nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Show what `apply` would change; exits 1 if anything
    Diff {
        #[command(flatten)]
        files: Files,
        #[command(flatten)]
        prune: Prune,
    },
    /// Check files without a server
    Validate(Files),
    /// Print the JSON Schema of Slipway's objects, for editors
    Schema,
    /// List objects, nodes, runs, approvals, decisions, agents or clusters
    Get(Get),
    /// Delete an object, or all that are in files
    Delete(Delete),
    /// Show each version of an object, with its author and what it changed
    History {
        #[command(flatten)]
        object: Object,
        #[command(flatten)]
        output: Output,
    },
    /// Apply an earlier version of an object
    Rollback {
        #[command(flatten)]
        object: Object,
        /// The version [default: the one before the latest change]
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
        to: Option<u32>,
    },
    /// Pass an external check
    Approve(Decide),
    /// Fail an external check
    Reject(Decide),
    /// Run a failed check again
    #[command(mut_args(optional_with_all))]
    Retry {
        #[command(flatten)]
        verdict: Decide,
        /// For every revision in which it has failed, or every one in --namespace; rejections stay
        #[arg(long)]
        all: bool,
    },
    /// Let any check count as passed; needs --reason
    Override(Decide),
    /// Take back a pass, so that new pods of the revision are held again
    Revoke(Decide),
    /// Wait until a revision is released; exits 1 if one of its checks fails
    Wait {
        #[command(flatten)]
        revision: RevisionName,
        /// released; ready, once a pod is Ready; or verified, once the post-checks have passed too
        #[arg(long, value_name = "STAGE", default_value = "released")]
        until: Milestone,
        /// Give up after this long
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Run the checks of rendered manifests and wait for their release, so that their rollout is not held
    Preflight {
        #[command(flatten)]
        files: Files,
        /// For objects that name none
        #[arg(short, long, value_name = "NS", default_value = "default", value_parser = namespace_name)]
        namespace: String,
        /// Give up after this long
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Say why a pod waits or a node stays
    Explain {
        what: Explained,
        /// The pod's or node's name, or the id of the node's instance
        name: String,
        /// The pod's namespace
        #[arg(short, long, value_name = "NS", default_value = "default")]
        namespace: String,
        #[command(flatten)]
        output: Output,
    },
    /// Show a cluster's agents and all that needs attention; exits 1 if anything does
    Status(Output),
    /// Show what the autoscaler would do now, and what it would cost; changes nothing
    Plan {
        /// As if these files had been applied; may be repeated
        #[arg(short, long = "filename", value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Read subfolders too
        #[arg(short = 'R', long)]
        recursive: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Show what consolidation would save; needs only a kubeconfig and read access to AWS, and changes nothing
    Savings {
        /// NodeGroups and an Autoscaler, for prices, limits and drain rules; may be repeated
        #[arg(short, long = "filename", value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Read subfolders too
        #[arg(short = 'R', long)]
        recursive: bool,
        /// An IAM role to assume for every AWS call
        #[arg(long, value_name = "ARN")]
        aws_assume_role_arn: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Drain a node and terminate its instance
    Drain {
        node: String,
        /// Only say what would happen to each pod
        #[arg(long)]
        dry_run: bool,
        /// Stop waiting after this long; the drain goes on
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Drop what the autoscaler has learned of a group's nodes, and end its back-off
    Forget {
        /// A NodeGroup
        #[arg(value_parser = object_name)]
        group: String,
    },
    /// Stop the autoscaler and undo its drains; needs only a kubeconfig
    Pause(Pause),
    /// Undo `pause`
    Resume(Pause),
    /// Let every pod start unchecked, or hold them again; needs only a kubeconfig
    Bypass(Bypass),
    /// Free every pod, stop the agents and remove what they have put into the cluster; needs only a kubeconfig
    Uninstall(Uninstall),
    /// Convert the configuration of Cluster Autoscaler, Karpenter, Escalator, Keptn or Argo Rollouts
    Import(Files),
    /// Manage bearer tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Recover from a restored database or a rebuilt cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of them, or - for standard input; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// Read subfolders too
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

#[derive(Args)]
pub struct Prune {
    /// Also delete the objects that have the labels of --selector and are not in the files
    #[arg(long, requires = "selector", hide_env = true)]
    pub prune: bool,
    /// The labels of what these files own. Each of their objects is given them
    #[arg(short = 'l', long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label, requires = "prune", hide_env = true)]
    pub selector: Vec<(String, String)>,
}

#[derive(Args)]
pub struct Delete {
    #[arg(ignore_case = true, required_unless_present = "files", requires = "name")]
    pub kind: Option<KindName>,
    pub name: Option<String>,
    /// Every object in this file or folder, or none; may be repeated
    #[arg(short, long = "filename", value_name = "FILE", conflicts_with = "kind", hide_env = true)]
    pub files: Vec<PathBuf>,
    /// Read subfolders too
    #[arg(short = 'R', long, hide_env = true)]
    pub recursive: bool,
    /// Pass over what does not exist
    #[arg(long)]
    pub ignore_not_found: bool,
    /// Check that it can be done, and delete nothing
    #[arg(long, hide_env = true)]
    pub dry_run: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// How to print
    #[arg(short = 'o', long = "output", value_name = "FORMAT", default_value = "table")]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Yaml,
    Json,
}

#[derive(Args)]
pub struct Object {
    #[arg(ignore_case = true)]
    pub kind: KindName,
    pub name: String,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum KindName {
    #[value(aliases = ["nodegroups", "ng"])]
    Nodegroup,
    #[value(alias = "autoscalers")]
    Autoscaler,
    #[value(alias = "checks")]
    Check,
    #[value(alias = "gates")]
    Gate,
    #[value(alias = "canaries")]
    Canary,
    #[value(alias = "notifiers")]
    Notifier,
}

impl From<KindName> for Kind {
    fn from(name: KindName) -> Kind {
        match name {
            KindName::Nodegroup => Kind::NodeGroup,
            KindName::Autoscaler => Kind::Autoscaler,
            KindName::Check => Kind::Check,
            KindName::Gate => Kind::Gate,
            KindName::Canary => Kind::Canary,
            KindName::Notifier => Kind::Notifier,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Listed {
    #[value(aliases = ["nodegroup", "ng"])]
    Nodegroups,
    #[value(alias = "autoscaler")]
    Autoscalers,
    #[value(alias = "check")]
    Checks,
    #[value(alias = "gate")]
    Gates,
    #[value(alias = "canary")]
    Canaries,
    #[value(alias = "notifier")]
    Notifiers,
    /// Objects of every kind
    All,
    /// What each node costs, how full it is and why it stays
    #[value(alias = "node")]
    Nodes,
    #[value(alias = "run")]
    Runs,
    /// What waits for a person, and verdicts that no pod has taken up; in every cluster, unless --cluster is given
    #[value(alias = "approval")]
    Approvals,
    #[value(alias = "decision")]
    Decisions,
    #[value(alias = "agent")]
    Agents,
    #[value(alias = "cluster")]
    Clusters,
}

#[derive(Args)]
pub struct Get {
    #[arg(ignore_case = true)]
    pub what: Listed,
    /// An object's name; for nodes a node, instance or group, for runs and approvals a check, for decisions a subject, for agents a type
    pub name: Option<String>,
    #[command(flatten)]
    pub output: Output,
    /// Keep printing as things change
    #[arg(short, long)]
    pub watch: bool,
    /// Only objects with these labels
    #[arg(short = 'l', long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = label)]
    pub selector: Vec<(String, String)>,
    /// Only runs or approvals in this namespace
    #[arg(short, long, value_name = "NS")]
    pub namespace: Option<String>,
    /// Only runs or approvals of this workload
    #[arg(long, value_name = "NAME")]
    pub workload: Option<String>,
    /// Only runs or approvals of this version
    #[arg(long, value_name = "VERSION")]
    pub version: Option<String>,
    /// Only runs or approvals of this revision
    #[arg(long, value_name = "ID")]
    pub revision: Option<String>,
    /// Only runs in this state, such as Failed
    #[arg(long, value_name = "STATE")]
    pub state: Option<slipway_core::gate::RunState>,
    /// Only decisions with this action, such as ScaleUp or Disagree
    #[arg(long, value_name = "ACTION")]
    pub action: Option<String>,
    /// Only decisions made within this time
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub since: Option<Duration>,
    /// The most revisions or decisions to list, counting back from the newest; 0 lists all
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub limit: usize,
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    slipway_core::names::label_key(key)?;
    slipway_core::names::label_value(value)?;
    Ok((key.to_owned(), value.to_owned()))
}

#[derive(Args)]
pub struct RevisionName {
    /// The workload's namespace
    #[arg(short, long, value_name = "NS", value_parser = namespace_name, required_unless_present = "revision")]
    pub namespace: Option<String>,
    /// The workload
    #[arg(long, value_name = "NAME", required_unless_present_any = ["revision", "image"])]
    pub workload: Option<String>,
    /// Its version
    #[arg(long, value_name = "VERSION", required_unless_present_any = ["revision", "image"])]
    pub version: Option<String>,
    /// One of its images, by tag or digest; with this, --workload and --version may be left out
    #[arg(long, value_name = "REF")]
    pub image: Option<String>,
    /// The revision's id, in place of those four
    #[arg(long, value_name = "ID")]
    pub revision: Option<String>,
}

fn optional_with_all(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "namespace" | "workload" | "version" => flag.required_unless_present("all"),
        _ => flag,
    }
}

#[derive(Args)]
pub struct Decide {
    pub check: String,
    #[command(flatten)]
    pub revision: RevisionName,
    /// Why; it is recorded, and shown on held pods
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Explained {
    Pod,
    Node,
}

#[derive(Args)]
pub struct Pause {
    /// A NodeGroup [default: the whole autoscaler]
    #[arg(value_parser = object_name)]
    pub group: Option<String>,
    /// The autoscaler agent's namespace [default: the one in which it has run]
    #[arg(short, long, value_name = "NS", value_parser = namespace_name)]
    pub namespace: Option<String>,
}

#[derive(Args)]
pub struct Bypass {
    pub position: Position,
    /// Why, for the record
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
    /// The scheduler agent's namespace [default: the one that its webhook names, else kube-system]
    #[arg(short, long, value_name = "NS", value_parser = namespace_name)]
    pub namespace: Option<String>,
}

#[derive(Args)]
pub struct Uninstall {
    /// The agents' namespace [default: the one in which a chart has installed them]
    #[arg(short, long, value_name = "NS", value_parser = namespace_name)]
    pub namespace: Option<String>,
    /// Only say what would be stranded
    #[arg(long)]
    pub dry_run: bool,
    /// Go on even if workloads would be stranded, or the autoscaler does not finish
    #[arg(long)]
    pub force: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Position {
    On,
    Off,
}

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Make a token and print its secret, this once
    Create {
        /// It is recorded as the author of all that is done with the token
        name: String,
        /// What it may do
        #[arg(long, value_parser = ["admin", "viewer", "reporter", "deployer", "agent"])]
        role: String,
        /// Let it reach every cluster, and not only --cluster
        #[arg(long)]
        all_clusters: bool,
        /// Further clusters that it may reach
        #[arg(long, value_name = "NAME", value_delimiter = ',', conflicts_with = "all_clusters")]
        also_cluster: Vec<String>,
        /// Its lifetime, such as 720h [default: no end]
        #[arg(long, value_name = "DURATION")]
        expires_in: Option<String>,
    },
    /// List tokens, without their secrets
    List(Output),
    /// Revoke a token and end its open streams
    Revoke { name: String },
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Let the cluster's agents follow a database that was replaced or restored
    AcceptStore,
    /// Free the cluster's name for a rebuilt Kubernetes cluster
    Unbind,
}
