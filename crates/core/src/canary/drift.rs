//! How a live object differs from the one that is wanted.

use serde_json::Value as Json;

/// Maps in which other people and the API server may have entries of their own. Everything else
/// that Slipway sets is compared whole, so that an added entry is drift too.
fn is_shared(path: &str) -> bool {
    matches!(
        path,
        "" | "metadata" | "spec" | "spec.template" | "spec.template.metadata" | "spec.template.spec"
    ) || path.ends_with("metadata.labels")
        || path.ends_with("metadata.annotations")
}

/// Mends `live` in place, and returns the paths of the fields that it had to change.
pub fn drift(wanted: &Json, live: &mut Json) -> Vec<String> {
    let mut fields = Vec::new();
    mend("", wanted, live, &mut fields);
    fields
}

fn mend(path: &str, wanted: &Json, live: &mut Json, fields: &mut Vec<String>) {
    if is_shared(path)
        && let Some(entries) = wanted.as_object()
    {
        if !live.is_object() {
            *live = Json::Object(Default::default());
        }
        for (key, value) in entries {
            let inner = crate::document::key_path(path, key);
            // Among annotations, empty and absent differ.
            if path.ends_with("annotations") && live[key] != *value {
                live[key] = value.clone();
                fields.push(inner);
            } else {
                mend(&inner, value, &mut live[key], fields);
            }
        }
    } else if plain(path, wanted) != plain(path, live) {
        match (&wanted[0], &live[0]) {
            (Json::Object(ours), Json::Object(theirs))
                if path.ends_with("containers") && live[1].is_null() =>
            {
                let keys: std::collections::BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
                let differing =
                    keys.into_iter().filter(|key| plain(key, &wanted[0][key]) != plain(key, &live[0][key]));
                fields.extend(differing.map(|key| format!("{path}[0].{key}")));
            }
            _ => fields.push(path.to_owned()),
        }
        *live = wanted.clone();
    }
}

/// Without what the API server leaves out, and with tolerations in a fixed order.
fn plain(path: &str, value: &Json) -> Json {
    match value {
        Json::Object(entries) => {
            let keeps_empty_text = path.ends_with("nodeSelector");
            let entries = entries
                .iter()
                .map(|(key, v)| (key.clone(), if keeps_empty_text { v.clone() } else { plain(key, v) }));
            let mut entries: serde_json::Map<_, _> = entries.filter(|(_, value)| !value.is_null()).collect();
            entries.sort_keys();
            if entries.is_empty() { Json::Null } else { entries.into() }
        }
        Json::Array(items) if items.is_empty() => Json::Null,
        Json::Array(items) => {
            let mut items: Vec<_> = items.iter().map(|item| plain("", item)).collect();
            if path.ends_with("tolerations") {
                items.sort_by_key(Json::to_string);
            }
            items.into()
        }
        Json::String(text) if text.is_empty() => Json::Null,
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_absent_annotation_is_not_an_empty_one() {
        let wanted = json!({"metadata": {"annotations": {"a": ""}}});
        let mut live = json!({"metadata": {"annotations": {"theirs": "x"}}});
        assert_eq!(drift(&wanted, &mut live), ["metadata.annotations.a"]);
        assert_eq!(live, json!({"metadata": {"annotations": {"theirs": "x", "a": ""}}}));
        assert!(drift(&wanted, &mut live).is_empty());
    }

    #[test]
    fn the_order_of_tolerations_is_no_drift_and_an_added_one_is() {
        let with = |keys: &[&str]| json!({"spec": {"template": {"spec": {"tolerations": keys.iter().map(|key| json!({"key": key})).collect::<Vec<_>>()}}}});
        assert!(drift(&with(&["a", "b"]), &mut with(&["b", "a"])).is_empty());
        assert_eq!(drift(&with(&["a"]), &mut with(&["a", "b"])), ["spec.template.spec.tolerations"]);
    }
}
