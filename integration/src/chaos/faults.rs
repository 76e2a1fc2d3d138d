//! What goes wrong, and how it is put right.

use std::collections::HashSet;

use nix::sys::signal::Signal;

use super::stage::{GROUPS, INSTANCE_TYPES, KINDS, Link, Replica, Stage};
use crate::aws::Aws;
use crate::fault_proxy::Fault as Reply;

const WRITES: [&str; 2] = ["SetDesiredCapacity", "TerminateInstanceInAutoScalingGroup"];

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    KillAgent(&'static str),
    PauseAgent(&'static str),
    KillServer,
    PauseServer,
    RestartPostgres,
    PausePostgres,
    FailOverPostgres,
    RestartApiServer,
    PauseApiServer,
    ExpireWatches,
    CutStreams,
    /// Open connections stay silent for good, and new ones for as long as the fault lasts.
    Silence(Link),
    ThrottleAws,
    FailLaunches,
    LoseAwsReplies,
    /// For one instance of each group, at the start and again at the end.
    WarnOfInterruption,
    ReviseTemplate,
}

pub type Undo<'a> = Box<dyn FnOnce() + 'a>;

impl Fault {
    /// Those that last for seconds, and overlap.
    pub fn brief() -> Vec<Fault> {
        use Fault::*;
        let mut all = vec![
            KillServer,
            PauseServer,
            RestartPostgres,
            FailOverPostgres,
            RestartApiServer,
            ExpireWatches,
            CutStreams,
            ThrottleAws,
            FailLaunches,
            LoseAwsReplies,
            WarnOfInterruption,
            ReviseTemplate,
        ];
        all.extend(KINDS.map(KillAgent));
        all.extend(KINDS.map(PauseAgent));
        all.extend(Link::ALL.map(Silence));
        all
    }

    /// Those that also strike alone, for longer than every keep-alive.
    pub fn long() -> Vec<Fault> {
        let mut all = vec![Fault::PauseServer, Fault::PausePostgres, Fault::PauseApiServer];
        all.extend(KINDS.map(Fault::PauseAgent));
        all.extend(Link::ALL.map(Fault::Silence));
        all
    }

    /// Without the part that it strikes.
    pub fn name(self) -> String {
        format!("{self:?}").split('(').next().unwrap().to_owned()
    }

    /// Returns the part that was struck and what mends it, or `None` while that part is busy.
    /// `choice` picks one of the two servers.
    pub fn begin<'a>(
        self,
        stage: &'a Stage,
        choice: usize,
        busy: &HashSet<&str>,
    ) -> Option<(String, Undo<'a>)> {
        let free = |part: String| Some(part).filter(|part| !busy.contains(part.as_str()));
        let (sandbox, server) = (&stage.sandbox, stage.servers()[choice]);
        let (aws, server_name) = (sandbox.aws(), format!("server {choice}"));
        // The leader, since a standby's failure shows little.
        let victim = |kind: &str| {
            let all = stage.replicas.iter().enumerate().filter(|(_, replica)| replica.kind == kind);
            let leads =
                |replica: &Replica| replica.agent.lock().as_ref().is_some_and(|agent| agent.is_leader());
            all.filter_map(|(n, replica)| Some((free(format!("{kind} {}", n / KINDS.len()))?, replica)))
                .max_by_key(|(_, replica)| leads(replica))
        };
        let signal_agent = |replica: &Replica, signal| {
            if let Some(agent) = replica.agent.lock().as_ref() {
                agent.process.signal(signal);
            }
        };
        let signal_server = move |signal| {
            if let Some(process) = server.process.lock().as_ref() {
                process.signal(signal);
            }
        };
        let misbehave = |actions: &'static [&'static str], reply: Reply| -> Undo<'a> {
            aws.proxy
                .faults
                .lock()
                .always
                .extend(actions.iter().map(|action| (action.to_string(), reply.clone())));
            Box::new(move || aws.proxy.faults.lock().always.clear())
        };
        Some(match self {
            Fault::KillAgent(kind) => {
                let (part, replica) = victim(kind)?;
                replica.agent.lock().take();
                (part, Box::new(move || *replica.agent.lock() = Some(stage.spawn(replica))))
            }
            Fault::PauseAgent(kind) => {
                let (part, replica) = victim(kind)?;
                signal_agent(replica, Signal::SIGSTOP);
                (part, Box::new(move || signal_agent(replica, Signal::SIGCONT)))
            }
            Fault::KillServer => {
                let part = free(server_name)?;
                server.stop(Signal::SIGKILL);
                (part, Box::new(move || server.spawn()))
            }
            Fault::PauseServer => {
                let part = free(server_name)?;
                signal_server(Signal::SIGSTOP);
                (part, Box::new(move || signal_server(Signal::SIGCONT)))
            }
            Fault::RestartPostgres => {
                let part = free("Postgres".into())?;
                sandbox.postgres.crash();
                (part, Box::new(move || sandbox.postgres.resume()))
            }
            Fault::PausePostgres => {
                let part = free("Postgres".into())?;
                sandbox.postgres.signal_all(Signal::SIGSTOP);
                (part, Box::new(move || sandbox.postgres.signal_all(Signal::SIGCONT)))
            }
            Fault::FailOverPostgres => {
                let part = free("Postgres".into())?;
                sandbox.postgres.fail_over_to_standby();
                (part, Box::new(move || sandbox.postgres.promote()))
            }
            Fault::PauseApiServer => {
                let part = free("the API server".into())?;
                sandbox.kubernetes.signal_api_server(Signal::SIGSTOP);
                (part, Box::new(move || sandbox.kubernetes.signal_api_server(Signal::SIGCONT)))
            }
            Fault::Silence(link) => {
                let part = free(format!("the link to {link:?}"))?;
                stage.link(link).silence_all();
                (part, Box::new(move || stage.link(link).silence_open_connections()))
            }
            Fault::RestartApiServer => {
                let part = free("the API server".into())?;
                sandbox.kubernetes.restart_api_server();
                (part, Box::new(move || sandbox.kubernetes.await_ready()))
            }
            Fault::ExpireWatches => {
                let part = free("the agents' watches".into())?;
                stage.watches.expire();
                (part, Box::new(move || stage.watches.expire()))
            }
            Fault::CutStreams => {
                let part = free("the streams".into())?;
                stage.streams.cut();
                (part, Box::new(move || stage.streams.cut()))
            }
            Fault::ThrottleAws => (
                free("AWS".into())?,
                misbehave(&["DescribeAutoScalingGroups", WRITES[0], WRITES[1]], Reply::Throttle),
            ),
            Fault::LoseAwsReplies => (free("AWS".into())?, misbehave(&WRITES, Reply::LoseReply)),
            Fault::WarnOfInterruption => {
                let part = free("some instances".into())?;
                let doomed: Vec<_> = GROUPS.iter().filter_map(|group| aws.instances(group).pop()).collect();
                let warn = move || {
                    for instance in &doomed {
                        aws.warn_of_interruption(instance);
                    }
                };
                warn();
                (part, Box::new(warn))
            }
            Fault::ReviseTemplate => {
                let part = free("the launch templates".into())?;
                for (group, instance_type) in GROUPS.into_iter().zip(INSTANCE_TYPES) {
                    aws.revise_template(group, Aws::template_data(instance_type));
                }
                (part, Box::new(|| ()))
            }
            Fault::FailLaunches => {
                let part = free("the launches".into())?;
                aws.proxy.faults.lock().out_of_capacity.extend(GROUPS.map(|group| (group.to_owned(), None)));
                let restore = move || {
                    for group in GROUPS {
                        aws.restore_capacity(group);
                    }
                };
                (part, Box::new(restore))
            }
        })
    }
}
