"""The chart `slipway`, from the manual's first command to its removal. Tests share one install."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

from fixtures import Fixtures
from host import ROOT, TOOLS, Failure, contains, equal, first_block, run, until
from moto import Moto
from node import NAME, Node, condition
from product import await_hold, deployment, only_pod, spec

NAMESPACE = "slipway"

# It passes only if it is given what Keptn would give it, and if its text arrives unchanged.
KEPTN_TASK = """
apiVersion: lifecycle.keptn.sh/v1
kind: KeptnTaskDefinition
metadata: {name: report, namespace: shop}
spec:
  python:
    parameters: {map: {greeting: "$(HOME) ${version}"}}
    secureParameters: {secret: report}
    inline:
      code: |
        import json, os
        context = json.loads(os.environ["KEPTN_CONTEXT"])
        print(context["workloadName"], context["taskType"], os.environ["SECURE_DATA"])
        print(json.loads(os.environ["DATA"])["greeting"], "$(SCRIPT) ${workload}")
"""


def documented_commands() -> list[str]:
    return first_block("install", "sh").replace("\\\n", "").splitlines()


def shell(fixtures: Fixtures, command: str) -> str:
    """Run a command of the manual. Helm gets further values, which keep AWS calls on moto."""
    node = fixtures.node
    values = fixtures.scratch / "moto-values.json"
    values.write_text(json.dumps({"agents": {"env": Moto(node.address).variables()}}))
    helm = f'helm() {{ command helm "$@" --values {shlex.quote(str(values))}; }}'
    env = {**node.client_environment(), **fixtures.image_variables}
    env["PATH"] = f"{TOOLS}/bin:{env['PATH']}"
    return run("bash", "-ec", f"{helm}; {command}", env=env)


def slipway(node: Node, *arguments: str, stdin: str = "") -> str:
    keeper = ("exec", "--stdin", "-n", NAMESPACE, "deploy/slipway-keeper", "--")
    return node.kubectl(*keeper, "slipway", *arguments, stdin=stdin)


def refusal(node: Node, *arguments: str, stdin: str = "") -> str:
    """Return the error of a Helm command that must fail."""
    try:
        node.helm(*arguments, stdin=stdin)
    except Failure as failure:
        return str(failure)
    raise Failure(f"helm {arguments[0]} did not fail")


def await_ready(node: Node, workload: str) -> None:
    until(
        f"{workload} to run", lambda: condition(only_pod(node, "shop", workload), "Ready") == "True"
    )


@cache
def followed_the_manual(fixtures: Fixtures) -> Node:
    node = fixtures.node
    push, install, deploy, list_approvals, approve = documented_commands()
    shell(fixtures, push)
    # The node cannot reach the host's loopback, and so is handed what it would pull.
    node.load(fixtures.image, fixtures.published)
    node.load(fixtures.stand_ins.pause, "registry.k8s.io/pause:3.10")
    fixtures.load_what_the_charts_pull()
    node.provide_volume("trial")

    with ThreadPoolExecutor() as threads:
        installing = threads.submit(shell, fixtures, install)
        while wait([installing], timeout=2).not_done:
            node.publish_services()
        installing.result()

    shell(fixtures, deploy)
    await_hold(node, "shop", "web")
    until("the approval to be listed", lambda: "sign-off" in shell(fixtures, list_approvals))
    equal("the approval", shell(fixtures, approve).strip(), first_block("install", "text"))
    await_ready(node, "web")
    return node


def test_the_manuals_five_commands_reach_a_gated_pod(fixtures: Fixtures) -> None:
    node = followed_the_manual(fixtures)
    until("a good status", lambda: "is in order" in slipway(node, "status"))


def test_an_imported_python_task_runs_with_keptns_environment(fixtures: Fixtures) -> None:
    node = followed_the_manual(fixtures)
    node.load(fixtures.stand_ins.python, "docker.io/library/python:3.13-alpine")
    node.kubectl(
        "create", "secret", "generic", "report", "-n", "shop", "--from-literal=SECURE_DATA=s3"
    )
    checks = slipway(node, "import", "-f", "-", stdin=KEPTN_TASK)
    slipway(node, "apply", "-f", "-", stdin=checks)
    metadata = {
        "namespace": "shop",
        "name": "cart",
        "annotations": {"keptn.sh/pre-deployment-tasks": "report", "keptn.sh/app": "store"},
    }
    node.apply({**deployment("shop", "cart"), "metadata": metadata})
    slipway(node, "approve", "sign-off", "-n", "shop", "--workload=cart", "--version=1")
    await_ready(node, "cart")
    (job,) = node.get("jobs", "-n", "shop")["items"]
    said = node.kubectl("logs", "-n", "shop", f"job/{job['metadata']['name']}")
    equal("the log", said, "store-cart pre s3\n$(HOME) ${version} $(SCRIPT) ${workload}")


def test_an_upgrade_applies_and_prunes_the_charts_specs(fixtures: Fixtures) -> None:
    node = followed_the_manual(fixtures)
    slipway(node, "apply", "-f", "-", stdin=json.dumps(spec("Check", "by-hand", external={})))

    upgrade = (
        "upgrade",
        "slipway",
        str(ROOT / "charts/slipway"),
        "-n",
        NAMESPACE,
        "--reuse-values",
        "--values=-",
    )

    def values(*specs: object) -> str:
        return json.dumps({"specs": specs})

    def stored() -> set[str]:
        objects = json.loads(slipway(node, "get", "all", "-o", "json"))["items"]
        return {each["metadata"]["name"] for each in objects} - {"shop.report"}

    node.helm(*upgrade, stdin=values(spec("Check", "new", external={})))
    equal("objects", stored(), {"by-hand", "new"})
    error = refusal(node, *upgrade, stdin=values(spec("Gate", "broken", checks=["absent"])))
    contains("Helm's error", error, "there is no Check")
    equal("objects", stored(), {"by-hand", "new"})
    node.helm(*upgrade, stdin=values())
    equal("objects", stored(), {"by-hand"})


def test_helm_uninstall_alone_strands_no_pod(fixtures: Fixtures) -> None:
    node = followed_the_manual(fixtures)
    gate = [
        spec("Check", "never", external={}),
        spec("Gate", "last", namespaces=["shop"], checks=["never"]),
    ]
    slipway(
        node, "apply", "-f", "-", stdin=json.dumps([*gate, spec("Canary", "plain", interval="2s")])
    )

    def verdict() -> str | None:
        return condition(node.get("node", NAME), "canary.slipway.dev/plain")

    until("the canary's verdict", verdict)
    node.apply(deployment("shop", "held"))
    await_hold(node, "shop", "held")

    uninstall = ("uninstall", "slipway", "-n", NAMESPACE)
    node.apply(deployment("shop", "permit", schedulerName="slipway"))
    contains("Helm's error", refusal(node, *uninstall), "Deployment shop/permit has schedulerName")
    node.kubectl("delete", "deployment", "permit", "-n", "shop", "--cascade=foreground")

    node.helm(*uninstall)
    equal("the canary's verdict", verdict(), None)
    equal("DaemonSets", node.get("daemonsets", "--all-namespaces")["items"], [])
    await_ready(node, "held")
    equal("labelled namespaces", node.get("namespaces", "-l", "slipway.dev/gate")["items"], [])
    left = node.get("configmaps", "-n", NAMESPACE)["items"]
    equal("ConfigMaps", [each["metadata"]["name"] for each in left], ["kube-root-ca.crt"])
    node.kubectl("delete", "namespace", "--ignore-not-found", NAMESPACE, "shop", "slipway-canary")
