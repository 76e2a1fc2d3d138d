//! The command line.

use std::io::Write;

use clap::Parser;
use serde_json::Value as Json;
use tempfile::NamedTempFile;

use super::traces::CLEAN;
use crate::commands::{Arguments, Verdict};

fn sim(line: &str) -> Result<(Verdict, String), String> {
    let mut out = Vec::new();
    let arguments = Arguments::try_parse_from(["slipway-sim"].into_iter().chain(line.split(' ')));
    let verdict =
        arguments.map_err(|error| error.to_string())?.run(&mut out).map_err(|error| error.to_string())?;
    Ok((verdict, String::from_utf8(out).unwrap()))
}

fn figures(line: &str) -> Json {
    serde_json::from_str(&sim(&format!("{line} --json")).unwrap().1).unwrap()
}

fn bill(line: &str) -> f64 {
    figures(line)["bill"].as_f64().unwrap()
}

fn file(text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

#[test]
fn the_seed_the_cores_and_the_hours_each_change_a_day() {
    let usual = bill("ci --cores 2000 --hours 1");
    assert_eq!(usual, bill("ci --cores 2000 --hours 1 --seed 1"));
    assert_ne!(usual, bill("ci --cores 2000 --hours 1 --seed 2"));
    assert!(bill("ci --cores 8000 --hours 1") > usual && bill("ci --cores 2000 --hours 3") > usual);
}

#[test]
fn a_trace_is_read_from_its_path_and_run_under_the_settings_of_a_file() {
    let trace = file(CLEAN);
    let line = format!("trace {}", trace.path().display());
    let report = sim(&line).unwrap().1;
    assert!(
        report.contains("over the lower bound") && report.contains("2, of which 0 were never bound"),
        "{report}"
    );

    let object = |kind: &str, spec: &str| {
        file(&format!(
            "{{apiVersion: slipway.dev/v1, kind: {kind}, metadata: {{name: default}}, spec: {spec}}}"
        ))
    };
    let eager = object("Autoscaler", "{scaleDown: {unneededTime: 1s}}");
    assert!(bill(&format!("{line} -f {}", eager.path().display())) < bill(&line));
    for (bad, cause) in [
        (object("Autoscaler", "{scaleDown: {unneeded: 1s}}"), "unneeded"),
        (object("Canary", "{}"), "not a Canary"),
    ] {
        assert!(sim(&format!("{line} -f {}", bad.path().display())).unwrap_err().contains(cause));
    }
    assert!(sim("trace /no/such/file").unwrap_err().starts_with("/no/such/file: No such file"));
}

#[test]
fn a_failure_prints_its_seed_its_rule_and_what_led_to_it() {
    let (verdict, out) = sim("faults --seeds 9 --seed 3 --count 10 --plant skips-the-list-of-pods").unwrap();
    assert_eq!(verdict, Verdict::Failed);
    for part in ["seed 3: NoPodIsKilled is broken at 0", "is terminated by Slipway", "--seed 3 --timeline"] {
        assert!(out.contains(part), "{part} is missing from {out}");
    }
    assert!(out.lines().count() < 100);
}

#[test]
fn faults_runs_as_many_seeds_as_asked_and_prints_a_timeline_on_request() {
    assert_eq!(
        sim("faults --seeds 2 --count 0").unwrap(),
        (Verdict::Passed, "faults: 0 faults over 2 seeds, 0 violations\n\n".into())
    );
    assert!(
        sim("faults --seed 1 --count 0 --timeline")
            .unwrap()
            .1
            .starts_with("00:00:00.000          an agent takes the Lease\n")
    );
}

#[test]
fn a_run_can_ask_for_more_of_awss_own_work() {
    let line = "faults --seed 1 --count 30 --timeline";
    let refreshes = |line: &str| sim(line).unwrap().1.matches("an instance refresh of").count();
    assert!(
        refreshes(&format!("{line} --with {}", ["instance-refreshes"; 30].join(","))) > refreshes(line) + 3
    );
}

#[test]
fn a_limit_in_the_settings_leaves_pods_waiting_and_breaks_no_rule() {
    let (trace, settings) = (
        file(CLEAN),
        file(
            "{apiVersion: slipway.dev/v1, kind: Autoscaler, metadata: {name: default}, spec: {limits: {maxNodes: 0}}}",
        ),
    );
    for command in [format!("trace {}", trace.path().display()), "web --cores 16 --hours 1".to_owned()] {
        let figures = figures(&format!("{command} -f {}", settings.path().display()));
        assert!(figures["violation"].is_null() && figures["bill"] == 0.0, "{figures}");
    }
}

#[test]
fn a_trace_is_billed_until_its_last_node_has_gone() {
    let trace = file("cpu_milli,memory_mib,num_gpu,creation_time,deletion_time\n1000,1024,0,0,3600\n");
    let hours = bill(&format!("trace {}", trace.path().display())) / 0.768;
    assert!((70.0..71.0).contains(&(hours * 60.0)), "{hours}");
}

const TYPES: &str = "instance_type,arch,vcpu,memory_mib,on_demand_usd_h,spot_saving_pct,spot_interruption
m5.4xlarge,amd64,16,65536,0.5,70,<5%
m6g.4xlarge,arm64,16,65536,0.001,70,<5%
";

#[test]
fn a_day_runs_on_one_fleet_of_a_files_types_and_on_spot_if_asked() {
    let bill_with = |types: &str, flags: &str| {
        let types = file(types);
        bill(&format!("ci --cores 500 --hours 1 --types {}{flags}", types.path().display()))
    };
    let usual = bill_with(TYPES, "");
    assert!((bill_with(&TYPES.replace("0.5,", "1.0,"), "") / usual - 2.0).abs() < 0.2);
    assert!((bill_with(TYPES, " --spot") / usual - 0.3).abs() < 0.1);
}

#[test]
fn a_file_of_types_that_cannot_be_read_is_refused_with_its_line() {
    for (old, new, cause) in [
        ("0.5,", "cheap,", "line 2: on_demand_usd_h"),
        (",16,65536,0.5", ",0,65536,0.5", "line 2: vcpu"),
        ("70,<5%\nm6g", "70,often\nm6g", "line 2: spot_interruption"),
        ("amd64", "arm64", "amd64 types"),
    ] {
        let types = file(&TYPES.replace(old, new));
        let error = sim(&format!("ci --hours 1 --types {}", types.path().display())).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert!(sim("ci --spot").unwrap_err().contains("--types"));
}
