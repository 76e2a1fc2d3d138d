//! Fills `${version}` and its kin into the pod of a `job` check.
//!
//! The values come from pods, so none may change how the kubelet or a shell reads the text around it.
//! Any other `${...}` is left for the Job's own shell, and so is one written `$${version}`.

use k8s_openapi::api::core::v1::PodTemplateSpec;

use super::Revision;
use super::image::is_image_character;
use super::template::{Lookup, NAMES, placeholders};
use crate::text::quote;

pub fn fill(template: &PodTemplateSpec, revision: &Revision) -> Result<PodTemplateSpec, String> {
    let mut filled = template.clone();
    let Some(pod) = &mut filled.spec else { return Ok(filled) };
    for container in pod.containers.iter_mut().chain(pod.init_containers.iter_mut().flatten()) {
        if let Some(image) = &mut container.image {
            *image = fill_image(image, revision)?;
        }
        for argument in container.command.iter_mut().chain(&mut container.args).flatten() {
            *argument = fill_argument(argument, revision)?;
        }
        for value in container.env.iter_mut().flatten().filter_map(|variable| variable.value.as_mut()) {
            *value = substitute(value, revision, |_, text| Ok(literal(text)))?;
        }
    }
    Ok(filled)
}

/// Text in which the kubelet expands no `$(NAME)`.
pub fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// For text from another tool, in which `${version}` and its kin are the shell's.
pub(crate) fn keep_shell_variables(text: &mut String) {
    let is_ours = |(at, name): &(usize, &str)| NAMES.contains(name) && !text[..*at].ends_with('$');
    let places: Vec<usize> = placeholders(text).filter(is_ours).map(|(at, _)| at).collect();
    for at in places.into_iter().rev() {
        text.insert(at, '$');
    }
}

pub(super) fn fill_image(image: &str, revision: &Revision) -> Result<String, String> {
    substitute(image, revision, |name, value| {
        if value.chars().all(is_image_character) {
            return Ok(value.to_owned());
        }
        Err(format!("the {name} {} cannot stand in an image's name", quote(value)))
    })
}

/// An argument of several words is likely a script, for which no escaping suits every language.
fn fill_argument(argument: &str, revision: &Revision) -> Result<String, String> {
    let is_script = argument.contains(char::is_whitespace);
    substitute(argument, revision, |name, value| {
        let is_one_word = value.chars().all(|c| is_image_character(c) || c == '+');
        if value.starts_with('-') || (is_script && !is_one_word) {
            return Err(format!(
                "the {name} {} could be read as code or as a flag; give it to the Job through env",
                quote(value)
            ));
        }
        Ok(literal(value))
    })
}

fn substitute(
    text: &str,
    revision: &Revision,
    escape: impl Fn(&str, &str) -> Result<String, String>,
) -> Result<String, String> {
    let (mut filled, mut copied) = (String::new(), 0);
    for (at, name) in placeholders(text) {
        let Some(value) = revision.get(name) else { continue };
        if text[..at].ends_with('$') {
            continue;
        }
        filled.push_str(&text[copied..at]);
        filled.push_str(&escape(name, value)?);
        copied = at + "${}".len() + name.len();
    }
    Ok(filled + &text[copied..])
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::gate::Identity;

    fn filled(version: &str, container: Json) -> Result<Json, String> {
        let images = vec!["r.io/web:2".into(), "proxy:9".into()];
        let identity =
            Identity { namespace: "shop".into(), workload: "web".into(), version: version.into(), images };
        let revision = Revision::new("c", identity, Default::default());
        let template =
            serde_json::from_value(json!({"spec": {"containers": [], "initContainers": [container]}}));
        Ok(json!(fill(&template.unwrap(), &revision)?)["spec"]["initContainers"][0].take())
    }

    #[test]
    fn images_commands_arguments_and_variables_are_filled() {
        let container = json!({
            "name": "a", "image": "${image}", "command": ["sh", "-c", "migrate ${workload} $${version} ${HOME}"],
            "args": ["--to=${version}"], "env": [{"name": "NS", "value": "${namespace}"}],
        });
        let expected = json!({
            "name": "a", "image": "r.io/web:2", "command": ["sh", "-c", "migrate web $${version} ${HOME}"],
            "args": ["--to=2"], "env": [{"name": "NS", "value": "shop"}],
        });
        assert_eq!(filled("2", container), Ok(expected));
    }

    #[test]
    fn a_value_stays_text_or_is_refused() {
        let version = "1; echo $(PASSWORD)";
        let as_text =
            json!({"name": "a", "args": ["${version}"], "env": [{"name": "V", "value": "${version}"}]});
        let container = filled(version, as_text).unwrap();
        assert_eq!([&container["args"][0], &container["env"][0]["value"]], ["1; echo $$(PASSWORD)"; 2]);
        assert!(filled(version, json!({"name": "a", "args": ["migrate ${version}"]})).is_err());
        assert!(filled(version, json!({"name": "a", "image": "web:${version}"})).is_err());
        assert!(filled("--drop", json!({"name": "a", "args": ["${version}"]})).is_err());
    }
}
