//! Keeps the manual's page of flags equal to the command line.

use std::fmt::Write;

use clap::{Arg, Command};

const HEAD: &str = "# Flags

A flag's variable is its name in capitals after `SLIPWAY_`: `--token-file` is `SLIPWAY_TOKEN_FILE`.
Those that choose what `apply`, `diff` and `delete` remove have none.
[Command line](cli.md) explains the commands. This page is generated from the code by
`UPDATE_DOCS=1 make test ARGS=reference`.

```console
$ SLIPWAY_CLUSTER=prod slipway get checks sign-off
error: there is no Check sign-off in the cluster prod
```
";

fn row(argument: &Arg) -> String {
    let choices: Vec<_> =
        argument.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let value = match argument.get_value_names() {
        _ if !argument.get_action().takes_values() => String::new(),
        _ if !choices.is_empty() => choices.join("|"),
        Some([name, ..]) => name.to_string(),
        _ => argument.get_id().as_str().to_uppercase(),
    };
    let short = argument.get_short().map(|letter| format!("-{letter}, ")).unwrap_or_default();
    let usage = argument.get_long().map_or(value.clone(), |long| format!("{short}--{long} {value}"));
    let default = match argument.get_default_values() {
        _ if argument.is_required_set() => "required".to_owned(),
        [default] => format!("`{}`", default.display()),
        _ => String::new(),
    };
    let help = argument.get_help().map(ToString::to_string).unwrap_or_default();
    format!("| `{}` | {default} | {} |", usage.trim().replace('|', r"\|"), help.replace('|', r"\|"))
}

/// Commands with the same arguments share a section.
fn gather(command: &Command, path: &str, sections: &mut Vec<(Vec<String>, Vec<String>)>) {
    let rows: Vec<_> = command.get_arguments().map(row).collect();
    match sections.iter_mut().find(|(_, known)| *known == rows) {
        _ if rows.is_empty() => {}
        Some((titles, _)) => titles.push(path.to_owned()),
        None => sections.push((vec![path.to_owned()], rows)),
    }
    for inner in command.get_subcommands() {
        gather(inner, format!("{path} {}", inner.get_name()).trim(), sections);
    }
}

#[test]
fn the_reference_page_lists_every_flag() {
    let (mut page, mut sections) = (HEAD.to_owned(), Vec::new());
    gather(&super::command(), "", &mut sections);
    for (titles, rows) in sections {
        let title = Some(titles.join(", ")).filter(|title| !title.is_empty());
        let title = title.as_deref().unwrap_or("Every command");
        writeln!(
            page,
            "\n## {title}\n\n| Argument | Default | Meaning |\n|---|---|---|\n{}",
            rows.join("\n")
        )
        .unwrap();
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "docs/flags.md is out of date; run UPDATE_DOCS=1 make test ARGS=reference"
    );
}
