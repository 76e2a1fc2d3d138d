//! Keptn's Deno and Python tasks, as pods on the languages' own images.

use serde_json::{Map, Value as Json, json};

use super::keptn::{SHARED_NAMESPACE, find, place};
use crate::document::Node;
use crate::gate::job_template::literal;

const DENO_IMAGE: &str = "docker.io/denoland/deno:alpine-2.0.6";
const PYTHON_IMAGE: &str = "docker.io/library/python:3.13-alpine";
/// Inline code travels in this annotation of the pod, which the kubelet mounts as a file and expands nothing in.
const CODE_ANNOTATION: &str = "script.slipway.dev/code";
const FOLDER: &str = "/var/data";
/// How many `functionRef`s are followed.
const MAX_ANCESTORS: usize = 8;

/// Keptn's image has three packages that Python's lacks. They are installed only for a script that imports them.
const PYTHON_LAUNCHER: &str = r#"set -ef
file=$SCRIPT
case $SCRIPT in
http://* | https://*)
  file=/tmp/function.py
  python -c 'import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])' "$SCRIPT" "$file" ;;
esac
for pair in requests:requests yaml:PyYAML git:GitPython; do
  module=${pair%:*}
  if grep -Eq "^[[:space:]]*(from|import([[:space:]].*,)?)[[:space:]]*$module([^[:alnum:]_]|$)" "$file"; then
    python -c "import $module" 2>/dev/null || python -m pip install --quiet --no-cache-dir --target /tmp/packages "${pair#*:}"
  fi
done
exec python $CMD_ARGS "$file"
"#;

#[derive(Clone, Copy, PartialEq)]
enum Language {
    Deno,
    Python,
}

enum Source<'a> {
    Inline(&'a str),
    ConfigMap(&'a str),
    Url(&'a str),
}

/// `function` is what `deno` was called before.
fn runtime(task: &Node) -> Option<(Language, &Node)> {
    let keys = [("function", Language::Deno), ("deno", Language::Deno), ("python", Language::Python)];
    let mut given = keys.into_iter().filter_map(|(key, language)| Some((language, task.at(&["spec", key])?)));
    given.find(|(_, runtime)| source(runtime).is_some() || text(runtime, &["functionRef", "name"]).is_some())
}

/// Keptn writes the fields that are not set as empty.
fn text<'a>(runtime: &'a Node, path: &[&str]) -> Option<&'a str> {
    runtime.text_at(path).filter(|text| !text.is_empty())
}

fn source(runtime: &Node) -> Option<Source<'_>> {
    let config_map = text(runtime, &["configMapRef", "name"]).map(Source::ConfigMap);
    let inline = text(runtime, &["inline", "code"]).map(Source::Inline);
    config_map.or(inline).or(text(runtime, &["httpRef", "url"]).map(Source::Url))
}

/// The task's runtime and those of its parents, the task's own first. The last has the code.
fn ancestry<'a>(task: &'a Node, objects: &[&'a Node]) -> Result<Vec<(Language, &'a Node)>, String> {
    let (mut chain, mut task) = (Vec::new(), task);
    while chain.len() < MAX_ANCESTORS {
        let (language, runtime) = runtime(task).ok_or("it has no container and no script")?;
        chain.push((language, runtime));
        let Some(parent) = text(runtime, &["functionRef", "name"]) else { return Ok(chain) };
        task = find(objects, "KeptnTaskDefinition", [place(task).0, SHARED_NAMESPACE], parent)
            .ok_or(format!("its functionRef {parent} is not in the input"))?;
    }
    Err("its functionRefs go round in a circle".into())
}

/// A child's settings win over its parent's.
fn environment(chain: &[(Language, &Node)], script: &str) -> Vec<Json> {
    let first = |path: &[&str]| chain.iter().find_map(|(_, runtime)| text(runtime, path));
    let mut data = Map::new();
    for (_, runtime) in chain.iter().rev() {
        for entry in runtime.at(&["parameters", "map"]).map_or(&[][..], Node::entries) {
            data.insert(entry.key.clone(), entry.node.text().unwrap_or_default().into());
        }
    }
    let variable = |name: &str, value: &str| json!({"name": name, "value": literal(value)});
    let mut variables =
        vec![variable("SCRIPT", script), variable("CMD_ARGS", first(&["cmdParameters"]).unwrap_or_default())];
    if !data.is_empty() {
        variables.push(variable("DATA", &Json::Object(data).to_string()));
    }
    if let Some(secret) = first(&["secureParameters", "secret"]) {
        variables.push(json!({"name": "SECURE_DATA", "valueFrom": {"secretKeyRef": {"name": secret, "key": "SECURE_DATA"}}}));
    }
    variables
}

/// A pod template that the restricted profile admits.
pub(super) fn pod(task: &Node, objects: &[&Node], notes: &mut Vec<String>) -> Result<Json, String> {
    let chain = ancestry(task, objects)?;
    let (language, source) = chain
        .last()
        .and_then(|(language, runtime)| Some((*language, source(runtime)?)))
        .ok_or("it has no script")?;
    let file = if language == Language::Deno { "function.ts" } else { "function.py" };
    let script = match source {
        Source::Url(url) => url.to_owned(),
        Source::Inline(_) | Source::ConfigMap(_) => format!("{FOLDER}/{file}"),
    };

    let mut variables = environment(&chain, &script);
    let (image, command) = match language {
        Language::Deno => {
            let rights = [
                "--allow-net",
                "--allow-read",
                "--allow-write",
                "--allow-env=DATA,SECURE_DATA,KEPTN_CONTEXT",
            ];
            (DENO_IMAGE, [&["deno", "run"], &rights[..], &["--", "$(SCRIPT)"]].concat())
        }
        Language::Python => {
            variables.push(json!({"name": "PYTHONPATH", "value": "/tmp/packages"}));
            (PYTHON_IMAGE, vec!["sh", "-c", PYTHON_LAUNCHER])
        }
    };
    let mut template = json!({"spec": {
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "script",
            "image": image,
            "command": command,
            "env": variables,
            "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
        }],
    }});

    let volume = match source {
        Source::Url(_) => return Ok(template),
        Source::ConfigMap(name) => {
            json!({"name": "script", "configMap": {"name": name, "items": [{"key": "code", "path": file}]}})
        }
        Source::Inline(code) => {
            if language == Language::Python
                && ["import git", "from git ", "curl"].iter().any(|word| code.contains(word))
            {
                let (namespace, name) = place(task);
                notes.push(format!("the task {namespace}/{name} may need git or curl, which {PYTHON_IMAGE} lacks; give it another image"));
            }
            template["metadata"] = json!({"annotations": {CODE_ANNOTATION: code}});
            let field = json!({"fieldPath": format!("metadata.annotations['{CODE_ANNOTATION}']")});
            json!({"name": "script", "downwardAPI": {"items": [{"path": file, "fieldRef": field}]}})
        }
    };
    template["spec"]["volumes"] = json!([volume]);
    template["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "script", "mountPath": FOLDER, "readOnly": true}]);
    Ok(template)
}
