//! Specs that are kept in step with a tree of files.

use std::os::unix::fs::symlink;

use serde_json::{Value as Json, json};
use slipway_integration::host::{Host, tool};
use slipway_integration::objects::{name, spec};
use slipway_integration::server::{Server, run};

use crate::{ROOT, server};

const SYNC: &str = "-R -f specs --prune -l from=git";

fn put(host: &Host, path: &str, objects: &[String]) {
    let path = host.dir.join("specs").join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, objects.join("---\n")).unwrap();
}

fn check(name: &str) -> String {
    spec("Check", name, "external: {}")
}

fn gate(name: &str, check: &str) -> String {
    spec("Gate", name, &format!("checks: [{check}]"))
}

fn stored(server: &Server) -> Vec<String> {
    server.items("get all").iter().map(|object| name(object).to_owned()).collect()
}

#[test]
fn a_prune_deletes_what_has_left_the_files_in_one_commit_and_diff_shows_it_first() {
    let (host, _postgres, server) = server(false, &[]);
    server.apply(&[check("by-hand")]);
    let group = |name| spec("NodeGroup", name, "autoScalingGroup: one, maxSize: 1");
    put(&host, "teams/shop.yaml", &[check("old"), gate("shop", "old"), group("before")]);
    server.cli(&format!("apply {SYNC}")).ok();
    server.cli(&format!("apply {SYNC} --cluster other")).ok();
    assert_eq!(server.items("get all -l from=git").len(), 3);

    put(&host, "teams/shop.yaml", &[check("new"), gate("shop", "new"), group("after")]);
    let diff = server.cli(&format!("diff {SYNC}")).fails(1, "--- stored/check/old").stdout;
    assert!(diff.contains("-  name: before"), "{diff}");
    assert!(server.cli(&format!("apply {SYNC} --dry-run")).ok().contains("check/old pruned (dry run)"));
    let commits = || server.items("get clusters default")[0]["storeRevision"].as_u64().unwrap();
    let before = commits();

    assert!(server.cli(&format!("apply {SYNC}")).ok().contains("nodegroup/before pruned"));
    assert_eq!(stored(&server), ["by-hand", "new", "shop", "after"]);
    assert_eq!(commits(), before + 1);
    assert_eq!(server.items("get all --cluster other").len(), 3);
    server.cli(&format!("diff {SYNC}")).ok();
}

#[test]
fn a_prune_that_could_do_harm_is_refused_whole() {
    let (host, _postgres, server) = server(false, &[]);
    put(&host, "top.yaml", &[check("top")]);
    put(&host, "teams/shop.yaml", &[check("nested")]);
    server.cli(&format!("apply {SYNC}")).ok();
    server.apply(&[gate("by-hand", "nested")]);
    let piped = |input: &str| server.cli_with("apply -f - --prune -l from=git", input);

    server.cli("apply -f specs --prune -l from=git").fails(2, "would delete what is not read");
    server.cli("apply -f specs --prune").fails(2, "--selector");
    server.cli("apply -f specs -l from=git").fails(2, "--prune");
    for nothing in ["", "# none\n", "[]", "{kind: List, items: []}"] {
        piped(nothing).fails(2, "holds no objects");
    }
    piped(&check("other")).fails(4, "Check nested is named by Gate by-hand");
    piped(&[check("nested"), gate("new", "top")].join("---\n")).fails(2, "there is no Check \"top\"");
    piped(&check("nested, labels: {from: elsewhere}")).fails(2, "<stdin>:3: metadata.labels");
    put(&host, "teams/shop.yaml", &[]);
    server.cli(&format!("apply {SYNC}")).fails(2, "shop.yaml is empty");
    put(&host, "teams/shop.yaml", &["kind: [".into()]);
    server.cli(&format!("apply {SYNC}")).fails(2, "shop.yaml");
    symlink("../not-checked-out", host.dir.join("specs/shared")).unwrap();
    server.cli(&format!("apply {SYNC}")).fails(2, "the link specs/shared leads nowhere");
    assert_eq!(stored(&server), ["nested", "top", "by-hand"]);
}

#[test]
fn subfolders_are_read_with_the_flag_and_named_without_it() {
    let (host, _postgres, server) = server(false, &[]);
    put(&host, "top.yaml", &[check("top")]);
    put(&host, "a/b/deep.YML", &[check("deep")]);
    put(&host, ".git/hidden.yaml", &[check("hidden")]);
    put(&host, "docs/notes.md", &["text".into()]);
    symlink("nowhere", host.dir.join("specs/.#top.yaml")).unwrap();

    let flat = server.cli("validate -f specs").fails(0, "1 object valid");
    assert_eq!(flat.stderr, "note: the files in specs/a are left out; -R reads subfolders\n");
    assert_eq!(server.cli("validate -R -f specs").fails(0, "2 objects valid").stderr, "");
    symlink("..", host.dir.join("specs/a/loop")).unwrap();
    server.cli("validate -R -f specs").fails(2, "loop");
}

#[test]
fn the_objects_of_files_are_deleted_together_or_not_at_all() {
    let (host, _postgres, server) = server(false, &[]);
    put(&host, "a/all.yaml", &[check("sign-off"), gate("shop", "sign-off")]);
    server.cli("apply -R -f specs").ok();
    server.cli_with("delete -f -", check("sign-off")).fails(4, "is named by Gate shop");
    put(&host, "more.yaml", &[spec("Check", "absent", "noLongerValid: 1")]);
    server.cli("delete -R -f specs").fails(3, "there is no Check absent");
    server
        .cli("delete -R -f specs --ignore-not-found --dry-run")
        .fails(0, "check/sign-off deleted (dry run)");
    server.cli("delete gate shop --dry-run").fails(0, "gate/shop deleted (dry run)");
    assert_eq!(stored(&server).len(), 2);

    assert_eq!(
        server.cli("delete -R -f specs --ignore-not-found").ok(),
        "check/sign-off deleted\ngate/shop deleted\n"
    );
    server.cli("delete gate shop --ignore-not-found").ok();
}

#[test]
fn variables_that_are_meant_for_other_commands_delete_nothing() {
    let (host, _postgres, server) = server(false, &[]);
    put(&host, "all.yaml", &[check("a, labels: {from: git}"), check("b")]);
    let variables =
        [("SLIPWAY_FILENAME", "specs"), ("SLIPWAY_SELECTOR", "from=git"), ("SLIPWAY_PRUNE", "true")];
    run(server.command("apply").envs(variables), b"").ok();
    run(server.command("apply -f -").envs(variables), check("c").as_bytes()).ok();
    run(server.command("delete check b").envs(variables), b"").ok();
    put(&host, "old/gone.yaml", &[check("gone")]);
    put(&host, "old/below/c.yaml", &[check("c")]);
    run(server.command("delete -f specs/old --ignore-not-found").env("SLIPWAY_RECURSIVE", "true"), b"").ok();
    assert_eq!(stored(&server), ["a", "c"]);
}

#[test]
fn a_deployer_keeps_the_specs_and_gives_no_verdict() {
    let (_host, _postgres, server) = server(true, &[]);
    let token = server.token("pipeline", "--role deployer");
    let as_deployer =
        |arguments: &str, input: &str| server.cli_with(&format!("{arguments} --token-file {token}"), input);
    as_deployer("apply -f -", &check("sign-off")).ok();
    for verb in ["approve", "reject", "override --reason x", "revoke"] {
        as_deployer(&format!("{verb} sign-off -n shop --image web:1"), "").fails(5, "has the role deployer");
    }
    server.cli("reject sign-off -n shop --image web:1").ok();
    as_deployer("retry sign-off -n shop --image web:1", "").fails(5, "has the role deployer");
    as_deployer("token create more --role deployer", "").fails(5, "needs the role admin");
    as_deployer("delete -f -", &check("sign-off")).ok();
    server.cli("token create wide --role deployer --all-clusters").fails(2, "must name its clusters");
}

#[test]
fn the_schema_takes_what_the_reader_takes_and_finds_wrong_fields_and_types() {
    let (host, _postgres, server) = server(false, &[]);
    host.write("schema.json", server.cli("schema").ok());
    // moto's environment has a validator.
    let python = std::fs::canonicalize(tool("moto_server")).unwrap().with_file_name("python");
    let program = "import json, sys, jsonschema
schema = json.load(open('schema.json'))
jsonschema.Draft7Validator.check_schema(schema)
print(json.dumps([jsonschema.Draft7Validator(schema).is_valid(each) for each in json.load(sys.stdin)]))";
    let verdicts = |yaml: &str| {
        let objects: Vec<Json> = serde_saphyr::from_multiple(yaml).unwrap();
        let printed =
            run(host.command(&python).args(["-c", program]), json!(objects).to_string().as_bytes()).ok();
        serde_json::from_str::<Vec<bool>>(&printed).unwrap()
    };
    server.cli(&format!("apply -f {ROOT}/examples")).ok();
    let loose =
        spec("NodeGroup", "loose", "autoScalingGroup: 7, maxSize: '2', dryRun: 'yes', template: null");
    server.apply(std::slice::from_ref(&loose));
    let accepted = verdicts(&format!("{}---\n{loose}", server.cli("get all -o yaml").ok()));
    assert!(accepted.len() > 10 && accepted.iter().all(|is_valid| *is_valid), "{accepted:?}");

    let wrong = [
        spec("Gate", "a", "check: [a]"),
        spec("Gate", "a", "mode: loud"),
        spec("Gate", "a, namespace: b", ""),
        spec("NodeGroup", "a", "maxSize: 2"),
        spec("NodeGroup", "a", "autoScalingGroup: a, maxSize: many"),
        spec("Check", "a", "after: a"),
    ];
    assert_eq!(verdicts(&wrong.join("---\n")), [false; 6]);
}
