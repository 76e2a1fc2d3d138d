//! The flags of a container's command, with its variables filled in as the kubelet and a shell would.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::document::Node;

/// A longer value is taken as unknown, so that variables that refer to each other cannot grow without end.
const MAX_VALUE_BYTES: usize = 4096;
const MAX_FILLED_PER_TEXT: usize = 100;
const QUOTES: [char; 2] = ['"', '\''];

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static KUBELET_VARIABLE: LazyLock<Regex> = LazyLock::new(|| compile(r"\$\$|\$\(([^)]+)\)"));
static SHELL_VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| compile(r"\$\{([^}]+)\}|\$([A-Za-z_][A-Za-z0-9_]*)"));

type Variables = BTreeMap<String, String>;

pub(super) struct Command {
    words: Vec<String>,
    is_shell: bool,
}

fn items<'a>(node: &'a Node, key: &str) -> &'a [Node] {
    node.get(key).map_or(&[], Node::items)
}

/// A variable that is not known stays as it is written.
fn fill(pattern: &Regex, text: &str, variables: &Variables) -> String {
    let value = |found: &Captures<'_>| match found.iter().skip(1).flatten().next() {
        Some(name) => variables.get(name.as_str()).map_or(&found[0], String::as_str).to_owned(),
        None => "$".to_owned(),
    };
    pattern.replacen(text, MAX_FILLED_PER_TEXT, value).into_owned()
}

fn config_map<'a>(objects: &[&'a Node], name: Option<&str>) -> Option<&'a Node> {
    let name = name?;
    let is_named = |object: &&Node| {
        object.text_at(&["kind"]) == Some("ConfigMap") && object.text_at(&["metadata", "name"]) == Some(name)
    };
    objects.iter().copied().find(is_named)?.get("data")
}

/// The variables whose values are in the container, or in a ConfigMap among `objects`.
fn variables(container: &Node, objects: &[&Node]) -> Variables {
    let mut variables = Variables::new();
    let set = |variables: &mut Variables, name: String, value: Option<String>| match value {
        Some(value) if value.len() <= MAX_VALUE_BYTES => variables.insert(name, value),
        _ => variables.remove(&name),
    };
    for source in items(container, "envFrom") {
        let prefix = source.text_at(&["prefix"]).unwrap_or_default();
        let data = config_map(objects, source.text_at(&["configMapRef", "name"]));
        for entry in data.map_or(&[][..], Node::entries) {
            set(&mut variables, format!("{prefix}{}", entry.key), entry.node.text().map(str::to_owned));
        }
    }
    for variable in items(container, "env") {
        let Some(name) = variable.text_at(&["name"]) else { continue };
        let value = match variable.get("valueFrom") {
            Some(source) => config_map(objects, source.text_at(&["configMapKeyRef", "name"]))
                .and_then(|data| data.text_at(&[source.text_at(&["configMapKeyRef", "key"])?]))
                .map(str::to_owned),
            None => {
                Some(fill(&KUBELET_VARIABLE, variable.text_at(&["value"]).unwrap_or_default(), &variables))
            }
        };
        set(&mut variables, name.to_owned(), value);
    }
    variables
}

/// Whether the container takes variables from the ConfigMap.
pub(super) fn reads(container: &Node, config_map: &str) -> bool {
    let whole = items(container, "envFrom").iter().map(|source| source.text_at(&["configMapRef", "name"]));
    let single = items(container, "env").iter();
    let single = single.map(|variable| variable.text_at(&["valueFrom", "configMapKeyRef", "name"]));
    whole.chain(single).any(|name| name == Some(config_map))
}

fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
}

impl Command {
    pub fn of(container: &Node, objects: &[&Node]) -> Command {
        let variables = variables(container, objects);
        let mut command = Command { words: Vec::new(), is_shell: false };
        for word in items(container, "command").iter().chain(items(container, "args")).filter_map(Node::text)
        {
            if matches!(word, "-c" | "-ec" | "-ce") {
                command.is_shell = true;
                continue;
            }
            let mut word = fill(&KUBELET_VARIABLE, word, &variables);
            if command.is_shell {
                word = fill(&SHELL_VARIABLE, &word, &variables);
            }
            // A command that runs through a shell is one long word.
            let parts =
                if word.starts_with('-') { vec![word.as_str()] } else { word.split_whitespace().collect() };
            let parts = parts.into_iter().filter(|part| *part != "\\");
            command.words.extend(parts.map(|part| part.trim_matches(QUOTES).to_owned()));
        }
        command
    }

    /// Each flag with its value, from `--a=b`, `--a b` or a bare `--a`.
    pub fn flags(&self) -> Vec<(String, &str)> {
        let mut words = self.words.iter().map(String::as_str).peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.find(|word| is_flag(word)) {
            let word = word.trim_start_matches('-');
            let (flag, value) = match word.split_once('=') {
                Some((flag, value)) => (flag, value.trim_matches(QUOTES)),
                None => (word, words.next_if(|next| !is_flag(next)).unwrap_or("true")),
            };
            flags.push((flag.replace('_', "-"), value));
        }
        flags
    }

    /// The first variable in `text` whose value is not known.
    pub fn unknown_variable<'t>(&self, text: &'t str) -> Option<&'t str> {
        let by_kubelet = KUBELET_VARIABLE.find_iter(text).find(|found| found.as_str() != "$$");
        // Without a shell, `${NAME}` is a template's, and has yet to be filled in.
        let by_shell =
            SHELL_VARIABLE.find_iter(text).find(|found| self.is_shell || found.as_str().ends_with('}'));
        Some(by_kubelet.or(by_shell)?.as_str())
    }

    /// Variables that stand alone, and so may hold any number of flags.
    pub fn unknown_words(&self) -> impl Iterator<Item = &str> {
        let follows_bare_flag = |before: &String| is_flag(before) && !before.contains('=');
        let alone = self.words.windows(2).filter(move |pair| !follows_bare_flag(&pair[0]));
        alone.map(|pair| pair[1].as_str()).filter(|word| self.unknown_variable(word) == Some(word))
    }
}
