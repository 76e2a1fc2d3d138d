//! End-to-end tests: the built binary, as separate processes, against real services.
#![allow(clippy::unwrap_used)]

mod access;
mod agents;
mod apps;
mod browser;
mod canary;
mod chaos;
mod charts;
mod checks;
mod cli;
mod console;
mod console_access;
mod console_in_browser;
mod docs;
mod drain;
mod fit;
mod fleets;
mod gate;
mod git;
mod history;
mod install;
mod interruptions;
mod learning;
mod machines;
mod manual;
mod moves;
mod notifications;
mod one_chart;
mod prices;
mod promotion;
mod recording;
mod releases;
mod rollouts;
mod scale_up;
mod shapes;
mod silence;
mod site;
mod slow_cloud;
mod store;
mod together;
mod traces;
mod upgrade;
mod verdicts;

use std::sync::Arc;

use slipway_integration::host::Host;
use slipway_integration::postgres::Postgres;
use slipway_integration::server::Server;
use slipway_integration::{Sandbox, story};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// A running server on a database of its own, with no cluster.
fn server(secure: bool, flags: &[&str]) -> (Arc<Host>, Postgres, Server) {
    let host = Host::new();
    let postgres = Postgres::start(&host);
    let server = Server::new(&host, &postgres, secure, flags);
    server.start();
    (host, postgres, server)
}

fn quickstart() -> String {
    std::fs::read_to_string(format!("{ROOT}/examples/quickstart.yaml")).unwrap()
}

#[test]
fn a_held_pod_gets_a_node_passes_its_check_runs_and_the_node_is_drained_away() {
    let sandbox = Sandbox::with_aws();
    let agents = story::play(&sandbox, |step| println!("{step}"));
    assert!(sandbox.await_output("status", "is in order").contains("lacks scale-in protection"));

    // Without pre-warming the node is asked for after the pass, and with it before.
    slipway_integration::rollouts::compare(&sandbox, |step| println!("{step}"));
    let order = "SELECT workload, decisions.started_at < runs.finished_at FROM revisions JOIN runs ON revision_id = revisions.id
        JOIN decisions ON details->>'pods' LIKE 'rollouts/' || workload || '-%' ORDER BY workload";
    assert_eq!(sandbox.postgres.query(order), "cold|f\nwarm|t");

    slipway_integration::showcase::leave(&sandbox, |step| println!("{step}"));

    let (dir, process) = (sandbox.host.dir.clone(), sandbox.server.process.lock().as_ref().unwrap().id());
    drop((agents, sandbox));
    slipway_integration::until("the sandbox's folder has gone", || !dir.exists());
    assert!(nix::sys::signal::kill(nix::unistd::Pid::from_raw(process.cast_signed()), None).is_err());
}
