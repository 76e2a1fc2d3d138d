//! The AnalysisTemplates of Argo Rollouts and Kargo.

use std::sync::LazyLock;
use std::time::Duration;

use regex::{Captures, Regex};
use serde_json::{Value as Json, json};

use super::Imported;
use crate::document::Node;
use crate::gate::job_template::keep_shell_variables;
use crate::names::slug;
use crate::schema::{Reader, describe, infer_json};
use crate::spec::{Condition, DEFAULT_CLUSTER, Draft, Kind};
use crate::text::quote;
use crate::time::parse_duration;

const CARRIED: [&str; 8] = [
    "name",
    "provider",
    "successCondition",
    "failureCondition",
    "interval",
    "count",
    "failureLimit",
    "consecutiveSuccessLimit",
];

static ARGUMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"\{\{\s*args\.([^\s{}]+)\s*\}\}"));
/// Without spaces: `result[0]>=0.95`, `asFloat(result)<1` or `all(result,{#<1000})`.
static COMPARISON: LazyLock<Regex> = LazyLock::new(|| {
    let (value, test) = (r"result(?:\[0\])?", r"((?:<=|>=|==|!=|<|>)[-+.0-9eE]+)");
    pattern(&format!(r"^(?:(?:{value}|asFloat\({value}\)){test}|(all|any)\(result,\{{?#{test}\}}?\))$"))
});

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

/// Each metric becomes a Check. The last takes the template's name and runs after the others.
pub(super) fn convert(template: &Node, out: &mut Imported) {
    let own_name = template.text_at(&["metadata", "name"]).unwrap_or_default();
    let name = match template.text_at(&["metadata", "namespace"]) {
        Some(namespace) => format!("{namespace}.{own_name}"),
        None => own_name.to_owned(),
    };
    let (mut checks, mut obstacles, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    if template.at(&["spec", "templates"]).is_some() {
        obstacles.push("it includes other templates; name their Checks in a Gate".to_owned());
    }
    let dry_runs = template.at(&["spec", "dryRun"]).map_or(&[][..], Node::items);
    if !dry_runs.is_empty() {
        obstacles
            .push("it has dryRun metrics; take those out, and give them a Gate in audit mode".to_owned());
    }
    for metric in template.at(&["spec", "metrics"]).map_or(&[][..], Node::items) {
        let title = metric.text_at(&["name"]).unwrap_or_default();
        let mut remarks = Vec::new();
        match with_arguments(metric, template).and_then(|metric| check(&metric, &mut remarks)) {
            Ok(spec) => checks.push((slug(&format!("{name}.{title}")), spec)),
            Err(why) => obstacles.push(format!("the metric {title} {why}")),
        }
        notes.extend(
            remarks.iter().map(|remark| format!("the metric {title} of the analysis {own_name} {remark}")),
        );
    }
    // A part of an analysis would be a weaker gate than the whole.
    if !obstacles.is_empty() {
        let why = obstacles.join("; ");
        return out.notes.push(format!("the analysis {own_name} is not carried: {why}"));
    }
    let Some((_, mut last)) = checks.pop() else {
        let why = "it has no metrics";
        return out.notes.push(format!("the analysis {own_name} is not carried: {why}"));
    };
    last["after"] = checks.iter().map(|(name, _)| name.clone()).collect();
    for (name, spec) in checks.iter().chain([&(slug(&name), last)]) {
        out.add(Kind::Check, name, spec);
    }
    out.notes.append(&mut notes);
}

/// The metric with each `{{args.NAME}}` replaced by that argument's default.
fn with_arguments(metric: &Node, template: &Node) -> Result<Node, String> {
    let arguments = template.at(&["spec", "args"]).map_or(&[][..], Node::items);
    let argument = |name: &str| arguments.iter().find(|it| it.text_at(&["name"]) == Some(name));
    let value_of = |name: &str| argument(name)?.text_at(&["value"]);
    let (mut filled, mut unset) = (metric.clone(), None);
    if metric.at(&["provider", "job"]).is_some() {
        filled.edit_texts(&mut keep_shell_variables);
    }
    filled.edit_texts(&mut |text| {
        let replaced = ARGUMENT.replace_all(text, |found: &Captures<'_>| {
            value_of(&found[1]).unwrap_or_else(|| {
                unset = Some(found[1].to_owned());
                ""
            })
        });
        *text = replaced.into_owned();
    });
    match unset {
        Some(name) if argument(&name).is_some_and(|it| it.at(&["valueFrom", "secretKeyRef"]).is_some()) => {
            Err(format!("takes {name} from a Secret; write a Check with headersFromSecret or a secretKeyRef"))
        }
        Some(name) => Err(format!(
            "uses the argument {name}, which has no value; give it one, such as \"${{workload}}\""
        )),
        None => Ok(filled),
    }
}

fn check(metric: &Node, remarks: &mut Vec<String>) -> Result<Json, String> {
    let provider =
        metric.get("provider").and_then(|provider| provider.entries().first()).ok_or("has no provider")?;
    let settings = &provider.node;
    let mut spec = match provider.key.as_str() {
        "prometheus" => {
            refuse_other_keys(settings, &["address", "query", "timeout"])?;
            let (url, query) = (settings.text_at(&["address"]), settings.text_at(&["query"]));
            json!({"prometheus": {"url": url, "query": query, "condition": condition(metric)?.to_string()}})
        }
        "web" if metric.get("successCondition").or(metric.get("failureCondition")).is_some() => {
            return Err("tests the body of a reply; write an http Check with expectBody".into());
        }
        "web" => {
            refuse_other_keys(settings, &["url", "method", "headers", "body", "timeoutSeconds"])?;
            let headers = settings.get("headers").map_or(&[][..], Node::items).iter();
            let headers =
                headers.map(|it| (it.text_at(&["key"]).unwrap_or_default(), it.text_at(&["value"])));
            let [url, method, body] = ["url", "method", "body"].map(|key| settings.text_at(&[key]));
            json!({"http": {"url": url, "method": method, "body": body, "headers": Json::from_iter(headers)}})
        }
        "job" => {
            let known = ["template", "backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"];
            refuse_other_keys(settings.get("spec").ok_or("has a job with no spec")?, &known)?;
            if settings.at(&["spec", "backoffLimit"]).and_then(Node::text) != Some("0") {
                remarks.push("has its pod tried once for each measurement; raise retries for more".into());
            }
            json!({"job": {"template": settings.at(&["spec", "template"]).map(infer_json)}})
        }
        other => return Err(format!("has the provider {other}; only prometheus, web and job are carried")),
    };
    let limits = [&["timeout"][..], &["timeoutSeconds"], &["spec", "activeDeadlineSeconds"]];
    if let Some(seconds) = limits.iter().find_map(|path| settings.text_at(path)) {
        spec["attemptTimeout"] = format!("{seconds}s").into();
    }
    add_counts(metric, &mut spec, remarks)?;
    let draft = Draft::from_parts(Kind::Check, &json!({"name": "trial"}), (&spec).into(), DEFAULT_CLUSTER);
    draft.finish().map_err(|problems| format!("makes no valid Check: {}", describe(&problems)))?;
    Ok(spec)
}

fn refuse_other_keys(settings: &Node, known: &[&str]) -> Result<(), String> {
    match settings
        .entries()
        .iter()
        .find(|entry| !known.contains(&entry.key.as_str()) && !entry.node.is_null())
    {
        Some(entry) => Err(format!("uses {}, which is not carried", entry.key)),
        None => Ok(()),
    }
}

/// Argo takes `count` measurements and bears `failureLimit` failures among them. Here the passes must come in a row.
fn add_counts(metric: &Node, spec: &mut Json, remarks: &mut Vec<String>) -> Result<(), String> {
    let number = |key: &str| {
        Reader::read::<Option<i32>>(metric.get(key))
            .map_err(|problems| format!("has a bad {key}: {}", describe(&problems)))
    };
    let interval = metric.text_at(&["interval"]);
    let count = number("consecutiveSuccessLimit")?
        .filter(|count| *count > 0)
        .or(number("count")?.filter(|count| *count > 0));
    if count.is_none() && interval.is_some() {
        remarks.push("runs without end in Argo, and here passes at its first success; raise consecutivePasses for more".into());
    }
    for entry in metric.entries().iter().filter(|entry| !CARRIED.contains(&entry.key.as_str())) {
        remarks.push(format!("has {}, which is not carried", entry.key));
    }
    let (passes, failures) = (count.unwrap_or(1), number("failureLimit")?.unwrap_or(0));
    spec["consecutivePasses"] = passes.into();
    spec["interval"] = interval.into();
    if failures >= 0 {
        spec["retries"] = failures.into();
    }
    if passes > 1 && failures != 0 {
        remarks.push(format!("needs its {passes} passes in a row here, and so may take longer than in Argo"));
    }
    // The usual limit of a run must not cut a long series short.
    let lengths = [interval, spec["attemptTimeout"].as_str()].into_iter().flatten();
    let round: Duration = lengths.filter_map(|text| parse_duration(text).ok()).sum();
    let attempts = passes.unsigned_abs().saturating_mul(failures.max(0).unsigned_abs().saturating_add(1));
    let limit = round.saturating_mul(attempts).saturating_add(Duration::from_secs(600));
    spec["timeout"] = format!("{}s", limit.as_secs()).into();
    Ok(())
}

/// What every sample must meet. With both conditions, they must be each other's opposite.
fn condition(metric: &Node) -> Result<Condition, String> {
    let success =
        metric.text_at(&["successCondition"]).map(|text| comparison(text, Describes::Success)).transpose()?;
    let failure =
        metric.text_at(&["failureCondition"]).map(|text| comparison(text, Describes::Failure)).transpose()?;
    match (success, failure) {
        (Some(success), Some(failure)) if success != failure => {
            Err("can be inconclusive, since its two conditions leave a gap".into())
        }
        (Some(condition), _) | (None, Some(condition)) => Ok(condition),
        (None, None) => Err("has no condition".into()),
    }
}

/// Which of a metric's two conditions a text is.
#[derive(Clone, Copy, PartialEq)]
enum Describes {
    Success,
    Failure,
}

/// What a sample must meet to pass, which for a failure condition is the opposite of its text.
fn comparison(text: &str, describes: Describes) -> Result<Condition, String> {
    let not_plain = || format!("has the condition {}, which is no plain comparison", quote(text));
    let compact: String = text.split_whitespace().collect();
    let found = COMPARISON.captures(&compact).ok_or_else(not_plain)?;
    // A pass needs all samples to be good, and so a failure needs any to be bad.
    let fitting = match describes {
        Describes::Success => "all",
        Describes::Failure => "any",
    };
    if found.get(2).is_some_and(|quantifier| quantifier.as_str() != fitting) {
        return Err(not_plain());
    }
    let test = found.get(1).or(found.get(3)).map_or("", |test| test.as_str());
    if describes == Describes::Success {
        return test.parse().map_err(|_| not_plain());
    }
    let opposites = [("<=", ">"), (">=", "<"), ("!=", "=="), ("<", ">="), (">", "<=")];
    let opposite = opposites.iter().find_map(|(from, to)| Some(format!("{to}{}", test.strip_prefix(from)?)));
    opposite.and_then(|test| test.parse().ok()).ok_or_else(not_plain)
}
