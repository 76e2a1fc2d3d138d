//! The docs and the examples, against the product.

use std::fmt::Write;

use prost_reflect::{Kind as ProtoKind, MessageDescriptor};
use slipway_api::json::{POOL, number};
use slipway_core::schema::{Field, FieldShape, Shape};
use slipway_core::spec::{Kind, Metadata};
use slipway_integration::host::tool;
use slipway_integration::server::run;

use crate::{ROOT, quickstart, server};

#[test]
fn each_grpcurl_example_runs_and_each_example_file_applies() {
    let (host, _postgres, server) = server(false, &[]);
    server.cli_with("apply -f -", quickstart()).ok();
    let mut pages: Vec<_> = std::fs::read_dir(format!("{ROOT}/docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|ending| ending == "md"))
        .chain([format!("{ROOT}/README.md").into()])
        .collect();
    pages.sort();
    let text: String = pages.iter().map(|page| std::fs::read_to_string(page).unwrap()).collect();
    let blocks: Vec<_> = text
        .split("```sh\n")
        .skip(1)
        .map(|rest| rest.split_once("```").unwrap().0)
        .filter(|block| block.contains("grpcurl"))
        .collect();
    assert!(blocks.len() >= 5);
    let path = format!("/usr/bin:/bin:{}", tool("grpcurl").parent().unwrap().display());
    for block in blocks {
        let output = run(
            host.command("bash")
                .env("PATH", &path)
                .args(["-ec", &block.replace("localhost:7447", &server.address)]),
            b"",
        );
        assert_eq!(output.code, 0, "{block}\n{output:?}");
    }
    run(server.command("apply --cluster examples -f").arg(format!("{ROOT}/examples")), b"").ok();
}

fn inner(shape: &Shape) -> &Shape {
    match shape {
        Shape::Optional(shape) | Shape::Given(shape) | Shape::List(shape) | Shape::Map(shape) => inner(shape),
        other => other,
    }
}

fn assert_same_fields(shape: &Shape, mut message: MessageDescriptor) {
    let Shape::Record(fields) = inner(shape) else { return };
    if message.name().starts_with("Given") {
        message = message.get_field(1).unwrap().kind().as_message().unwrap().clone();
    }
    let names: Vec<_> = message.fields().map(|field| field.json_name().to_owned()).collect();
    assert_eq!(
        fields.iter().map(|field| field.name.clone()).collect::<Vec<_>>(),
        names,
        "{}",
        message.name()
    );
    for (field, proto) in fields.iter().zip(message.fields()) {
        match (inner(&field.shape), proto.kind()) {
            (Shape::Choice(words), ProtoKind::Enum(values)) => {
                assert_eq!(
                    words.iter().map(|(word, _)| number(values.name(), word)).collect::<Vec<_>>(),
                    Vec::from_iter(1..values.values().len() as i32)
                );
                assert!(words.iter().all(|(word, name)| [*word, *name].contains(
                    &slipway_api::json::word(values.name(), number(values.name(), word)).as_str()
                )));
            }
            (_, ProtoKind::Message(nested)) => assert_same_fields(&field.shape, nested),
            (Shape::Text(_), ProtoKind::String)
            | (Shape::Bool, ProtoKind::Bool)
            | (Shape::Number, ProtoKind::Double)
            | (Shape::Integer, ProtoKind::Uint32 | ProtoKind::Int32) => {}
            _ => panic!("{} has another type in the API", proto.full_name()),
        }
    }
}

#[test]
fn the_typed_api_has_exactly_the_fields_of_the_specs() {
    Kind::ALL.iter().for_each(|kind| {
        assert_same_fields(
            &kind.shape(),
            POOL.get_message_by_name(&format!("slipway.v1.{kind}Spec")).unwrap(),
        )
    });
}

fn type_name(shape: &Shape) -> String {
    match shape {
        Shape::Text(syntax) => (*syntax).into(),
        Shape::Integer => "integer".into(),
        Shape::Number => "number".into(),
        Shape::Bool => "boolean".into(),
        Shape::Choice(words) => {
            words.iter().map(|(word, _)| format!("`{word}`")).collect::<Vec<_>>().join(", ")
        }
        Shape::Optional(shape) | Shape::Given(shape) => type_name(shape),
        Shape::List(shape) => format!("list: {}", type_name(shape)),
        Shape::Map(shape) => format!("map: {}", type_name(shape)),
        Shape::Record(_) => "object".into(),
        Shape::PodTemplate => "pod template".into(),
    }
}

fn rows(page: &mut String, prefix: &str, shape: &Shape) {
    let Shape::Record(fields) = inner(shape) else { return };
    for FieldShape { name, doc, default, shape } in fields {
        let is_required =
            !matches!(shape, Shape::Optional(_) | Shape::List(_) | Shape::Map(_) | Shape::Record(_));
        let default =
            default.map_or(if is_required { "required" } else { "" }.to_owned(), |yaml| format!("`{yaml}`"));
        writeln!(page, "| `{prefix}{name}` | {} | {default} | {} |", type_name(shape), doc.trim()).unwrap();
        rows(
            page,
            &format!("{prefix}{name}{}.", if type_name(shape).starts_with("list") { "[]" } else { "" }),
            shape,
        );
    }
}

const EXAMPLE: &str = "
`slipway validate` checks a file against this page, with no server:

```yaml
# general.yaml
apiVersion: slipway.dev/v1
kind: NodeGroup
metadata: {name: general}
spec: {autoScalingGroup: general, minSize: 5, maxSize: 2}
```

```console
$ slipway validate -f general.yaml
error: general.yaml:4: spec.minSize: 5 is above maxSize (2)
```
";

#[test]
fn the_reference_page_lists_every_field() {
    let mut page = "# Specs\n\nEvery object has `apiVersion: slipway.dev/v1`, a `kind`, `metadata` and a `spec`. A duration is written like `90s` or `1h30m`, \
        and a quantity like `500m` or `16Gi`. This page is generated from the code by `UPDATE_DOCS=1 make test ARGS=reference`.\n"
        .to_owned();
    page += EXAMPLE;
    for (title, shape) in [("metadata", Metadata::shape())]
        .into_iter()
        .chain(Kind::ALL.iter().map(|kind| (kind.as_str(), kind.shape())))
    {
        write!(page, "\n## {title}\n\n| Field | Type | Default | Meaning |\n|---|---|---|---|\n").unwrap();
        rows(&mut page, "", &shape);
    }
    let path = format!("{ROOT}/docs/specs.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "docs/specs.md is out of date; run UPDATE_DOCS=1 make test ARGS=reference"
    );
}
