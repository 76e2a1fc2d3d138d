//! How many pods an update of a workload stops before their successors run.

use serde_json::Value as Json;

/// Zero for an update that sets no rollout going, such as scaling. `before` and `after` are the whole
/// Deployment, StatefulSet or DaemonSet.
pub fn pods_stopped(before: &Json, after: &Json) -> u32 {
    let kind = after["kind"].as_str().unwrap_or_default();
    let (old, new) = (&before["spec"], &after["spec"]);
    let is_resumed = old["paused"] == true
        || (old["updateStrategy"]["type"] == "OnDelete" && new["updateStrategy"]["type"] != "OnDelete")
        || partition(new) < partition(old);
    if (old["template"] == new["template"] && !is_resumed) || new["paused"] == true {
        return 0;
    }
    let strategy = if kind == "Deployment" { &new["strategy"] } else { &new["updateStrategy"] };
    let unavailable = &strategy["rollingUpdate"]["maxUnavailable"];
    let has_surge = share(&strategy["rollingUpdate"]["maxSurge"], 100).is_some_and(|surge| surge > 0.0);
    let replicas = count(&new["replicas"]);
    match (kind, strategy["type"].as_str()) {
        ("Deployment", Some("Recreate")) => replicas,
        ("Deployment", _) => {
            let stopped = share(unavailable, replicas).unwrap_or_default().floor() as u32;
            // With neither, the controller stops one pod to make room.
            (if has_surge { stopped } else { stopped.max(1) }).min(replicas)
        }
        ("StatefulSet", Some("RollingUpdate")) => {
            let stopped = share(unavailable, replicas).unwrap_or_default().floor() as u32;
            stopped.max(1).min(replicas.saturating_sub(partition(new)))
        }
        ("DaemonSet", Some("RollingUpdate")) if !has_surge => {
            let nodes = count(&before["status"]["desiredNumberScheduled"]);
            share(unavailable, nodes).unwrap_or(1.0).ceil() as u32
        }
        _ => 0,
    }
}

fn count(value: &Json) -> u32 {
    value.as_u64().and_then(|number| number.try_into().ok()).unwrap_or(0)
}

fn partition(spec: &Json) -> u32 {
    count(&spec["updateStrategy"]["rollingUpdate"]["partition"])
}

/// A number, or a percentage of `total`.
fn share(value: &Json, total: u32) -> Option<f64> {
    match value.as_str() {
        Some(text) => Some(text.strip_suffix('%')?.parse::<f64>().ok()? * f64::from(total) / 100.0),
        None => value.as_f64(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(kind: &str, spec: &Json, template: u32) -> Json {
        let mut object = json!({"kind": kind, "spec": spec, "status": {"desiredNumberScheduled": 15}});
        object["spec"]["template"] = template.into();
        object
    }

    fn rolling(key: &str, replicas: u32, settings: Json) -> Json {
        json!({"replicas": replicas, key: {"type": "RollingUpdate", "rollingUpdate": settings}})
    }

    #[test]
    fn each_strategy_stops_what_its_controller_would() {
        let by_default = json!({"maxUnavailable": "25%", "maxSurge": "25%"});
        for (kind, spec, stopped) in [
            ("Deployment", json!({"replicas": 2, "strategy": {"type": "Recreate"}}), 2),
            ("Deployment", json!({"replicas": 2, "strategy": {"type": "Recreate"}, "paused": true}), 0),
            ("Deployment", rolling("strategy", 3, by_default.clone()), 0),
            ("Deployment", rolling("strategy", 8, by_default), 2),
            ("Deployment", rolling("strategy", 2, json!({"maxUnavailable": "10%", "maxSurge": 0})), 1),
            ("StatefulSet", rolling("updateStrategy", 3, json!({"partition": 0})), 1),
            ("StatefulSet", rolling("updateStrategy", 3, json!({"partition": 3})), 0),
            ("StatefulSet", json!({"replicas": 3, "updateStrategy": {"type": "OnDelete"}}), 0),
            ("DaemonSet", rolling("updateStrategy", 0, json!({"maxUnavailable": "10%", "maxSurge": 0})), 2),
            ("DaemonSet", rolling("updateStrategy", 0, json!({"maxUnavailable": 0, "maxSurge": 1})), 0),
        ] {
            assert_eq!(
                pods_stopped(&object(kind, &spec, 1), &object(kind, &spec, 2)),
                stopped,
                "{kind} {spec}"
            );
        }
    }

    #[test]
    fn scaling_stops_nothing_and_resuming_does() {
        let stopped = |kind, before: Json, after: Json| {
            pods_stopped(&object(kind, &before, 1), &object(kind, &after, 1))
        };
        let recreate = |replicas, paused| json!({"replicas": replicas, "paused": paused, "strategy": {"type": "Recreate"}});
        assert_eq!(stopped("Deployment", recreate(2, false), recreate(3, false)), 0);
        assert_eq!(stopped("Deployment", recreate(2, true), recreate(2, false)), 2);
        let set = |replicas, partition| rolling("updateStrategy", replicas, json!({"partition": partition}));
        assert_eq!(stopped("StatefulSet", set(2, 2), set(3, 2)), 0);
        assert_eq!(stopped("StatefulSet", set(2, 2), set(2, 1)), 1);
    }
}
