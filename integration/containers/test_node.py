"""Both charts, with their default images and replicas, as real pods. Tests share one install."""

import base64
import json
from functools import cache
from typing import Any

from fixtures import Fixtures
from host import ROOT, VERSION, contains, equal, run, until
from moto import Moto
from node import NAME, Node, condition
from product import (
    AGENTS,
    GATE,
    Cli,
    approve_and_await_start,
    await_hold,
    deployment,
    only_pod,
    spec,
)

NAMESPACE = "slipway"
SERVER = f"slipway-server.{NAMESPACE}.svc"


def install_chart(node: Node, chart: str, values: object) -> None:
    release = ("install", chart, ROOT / "charts" / chart, f"--namespace={NAMESPACE}")
    node.helm(*release, "--values=-", stdin=json.dumps(values))
    node.publish_services()


def await_pods(node: Node, name: str, count: int) -> None:
    def are_ready() -> bool:
        pods = node.pods(NAMESPACE, f"--selector=app.kubernetes.io/name=slipway-{name}")
        equal("ready", [condition(pod, "Ready") for pod in pods], ["True"] * count)
        return True

    until(f"the {name}'s pods", are_ready)


def connect(fixtures: Fixtures) -> Cli:
    """Return an admin's command line in the node's network, with the chart's CA and token."""
    node = fixtures.node
    mounts = []
    for secret, key in (("slipway-server-admin", "token"), ("slipway-server-tls", "ca.crt")):
        file = fixtures.scratch / key
        file.write_bytes(base64.b64decode(node.get("secret", secret, "-n", NAMESPACE)["data"][key]))
        file.chmod(0o644)
        mounts.append(f"--volume={file}:/{key}:ro")
    service = node.get("service", "slipway-server", "-n", NAMESPACE)["spec"]["clusterIP"]
    node.execute("tee", "-a", "/etc/hosts", stdin=f"{service} {SERVER}\n")
    # The image has no shell to idle in, so the probe keeps the container up.
    idle = (fixtures.image, "probe", "--node-name=none", "--listen=127.0.0.1:0")
    container = run(
        "docker", "run", "--detach", f"--network=container:{node.container}", *mounts, *idle
    )
    return Cli(
        container, f"--server=https://{SERVER}:7447", "--token-file=/token", "--ca-file=/ca.crt"
    )


@cache
def installed(fixtures: Fixtures) -> Cli:
    node = fixtures.node
    node.load(fixtures.image, f"docker.io/library/slipway:{VERSION}")
    fixtures.load_what_the_charts_pull()
    node.create_namespace(NAMESPACE)
    node.provide_volume("two-charts")

    install_chart(node, "slipway-server", {"postgres": {"enabled": True}})
    await_pods(node, "postgres", 1)
    await_pods(node, "server", 2)
    cli = connect(fixtures)
    cli.await_server()

    token = cli("token", "create", "agents", "--role=agent", "--cluster=default")
    secret = ("secret", "generic", "agent-token", "--from-file=token=/dev/stdin")
    node.kubectl("create", *secret, "-n", NAMESPACE, stdin=token)
    server = {
        "url": f"https://{SERVER}:7447",
        "tokenSecret": "agent-token",
        "caSecret": "slipway-server-tls",
    }
    install_chart(node, "slipway-agents", {"server": server, "env": Moto(node.address).variables()})
    for agent in AGENTS:
        await_pods(node, agent, 2)
    cli.await_agents(replicas=2)
    return cli


def test_the_charts_run_as_restricted_pods(fixtures: Fixtures) -> None:
    installed(fixtures)
    node = fixtures.node
    pods = node.pods(NAMESPACE)
    equal("pods", len(pods), 9)
    for pod in pods:
        for container in pod["status"]["containerStatuses"]:
            contains(pod["metadata"]["name"], container["containerID"], "containerd://")
    users = {
        line.split()[0]
        for line in node.execute("ps", "-o", "user,comm").splitlines()
        if line.split()[1] == "slipway"
    }
    equal("the users of Slipway's processes", users, {"65532"})


def test_the_canary_judges_the_node(fixtures: Fixtures) -> None:
    cli, node = installed(fixtures), fixtures.node

    def canary(*tcp: str) -> object:
        targets = {"dns": ["kubernetes.default.svc.cluster.local"], "tcp": tcp}
        return spec("Canary", "network", targets=targets, interval="2s", timeout="1s")

    def verdict() -> str | None:
        return condition(node.get("node", NAME), "canary.slipway.dev/network")

    cli.apply(canary(f"{SERVER}:7447"))
    until("a healthy verdict", lambda: verdict() == "True")
    (pod,) = node.pods("slipway-canary")
    equal(
        "the image, by default the agent's",
        pod["spec"]["containers"][0]["image"],
        f"slipway:{VERSION}",
    )

    # Nothing listens on that port of the node.
    cli.apply(canary(f"{node.address}:9"))
    until("an unhealthy verdict", lambda: verdict() == "False")

    cli("delete", "canary", "network")
    until("the verdict to go", lambda: verdict() is None)


def test_the_webhook_holds_a_deployment_until_it_is_approved(fixtures: Fixtures) -> None:
    cli, node = installed(fixtures), fixtures.node
    node.create_namespace("shop", "slipway.dev/gate=enabled")
    cli.require_sign_off("shop")
    cli.await_agents(replicas=2)
    node.apply(deployment("shop", "web"))
    pod = await_hold(node, "shop", "web")
    equal("scheduling gates", pod["spec"].get("schedulingGates"), [GATE])
    contains("explain", cli("explain", "pod", pod["metadata"]["name"], "-n", "shop"), "sign-off")
    approve_and_await_start(cli, node, "shop", "web")


def test_the_permit_scheduler_holds_a_deployment_until_it_is_approved(fixtures: Fixtures) -> None:
    cli, node = installed(fixtures), fixtures.node
    node.create_namespace("permit")
    cli.require_sign_off("permit")
    cli.await_agents(replicas=2)
    node.apply(deployment("permit", "web", schedulerName="slipway"))

    def reservation() -> Any:
        annotations = only_pod(node, "permit", "web")["metadata"].get("annotations", {})
        return annotations.get("slipway.dev/reserved-node")

    equal("the reserved node", until("a reservation", reservation), NAME)
    await_hold(node, "permit", "web")
    approve_and_await_start(cli, node, "permit", "web")


def test_the_autoscaler_grows_a_group_for_a_pending_pod(fixtures: Fixtures) -> None:
    cli, node = installed(fixtures), fixtures.node
    moto = Moto(node.address)
    moto.create_group("batch", "m5.large")
    labels = {"pool": "batch"}
    group = {"autoScalingGroup": "batch", "minSize": 0, "maxSize": 3}
    cli.apply(spec("NodeGroup", "batch", **group, template={"labels": labels}))
    node.create_namespace("batch")
    equal("the group's size", moto.desired_capacity("batch"), 0)
    node.apply(deployment("batch", "worker", nodeSelector=labels))
    until("the group to grow", lambda: moto.desired_capacity("batch") == 1)
