"""Drives an installed Slipway through its command line, however it was installed."""

import json
from typing import Any

from host import VERSION, equal, run, until
from node import Node, condition

AGENTS = ("autoscaler", "canary", "scheduler")
GATE = {"name": "slipway.dev/checks"}
PASSED = "slipway.dev/ChecksPassed"


def spec(kind: str, name: str, **fields: object) -> dict[str, object]:
    metadata = {"name": name}
    return {"apiVersion": "slipway.dev/v1", "kind": kind, "metadata": metadata, "spec": fields}


def deployment(namespace: str, name: str, **pod: object) -> dict[str, object]:
    """Return version 1 of a workload, which is ready once it serves HTTP."""
    labels = {"app.kubernetes.io/name": name, "app.kubernetes.io/version": "1"}
    container = {
        "name": "web",
        "image": "pause:stand-in",
        "command": ["httpd", "-f", "-p", "8080"],
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 1},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    security = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {"containers": [container], "securityContext": security, **pod},
            },
        },
    }


class Cli:
    def __init__(self, container: str, *flags: str) -> None:
        self.command = ("docker", "exec", "--interactive", container, "slipway", *flags)

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        return run(*self.command, *arguments, stdin=stdin)

    def get(self, *arguments: str) -> Any:
        return json.loads(self("get", *arguments, "-o", "json"))

    def apply(self, *specs: object) -> None:
        self("apply", "-f", "-", stdin=json.dumps(specs))

    def await_server(self) -> None:
        until("the server", lambda: self.get("clusters"))

    def await_agents(self, replicas: int = 1) -> None:
        """Wait until every replica of each agent is connected and up to date, and one leads."""

        def are_current() -> bool:
            agents = [agent for agent in self.get("agents")["items"] if agent["connected"]]
            found = [(a["type"].lower(), a["version"], int(a["behind"])) for a in agents]
            equal("agents", sorted(found), sorted([(a, VERSION, 0) for a in AGENTS] * replicas))
            leaders = [a["type"].lower() for a in agents if a["state"]["leader"]]
            equal("leaders", sorted(leaders), list(AGENTS))
            return True

        until("the agents", are_current)

    def require_sign_off(self, namespace: str) -> None:
        self.apply(
            spec("Check", "sign-off", external={}),
            spec("Gate", namespace, namespaces=[namespace], checks=["sign-off"]),
        )


def only_pod(node: Node, namespace: str, workload: str) -> Any:
    pods = node.pods(namespace, f"--selector=app.kubernetes.io/name={workload}")
    equal(f"pods of {workload}", len(pods), 1)
    return pods[0]


def await_hold(node: Node, namespace: str, workload: str) -> Any:
    """Return the workload's pod, once the agent says that it waits."""

    def held() -> Any:
        pod = only_pod(node, namespace, workload)
        equal(PASSED, condition(pod, PASSED), "False")
        return pod

    pod = until(f"{workload} to be held", held)
    equal("the held pod's node", pod["spec"].get("nodeName"), None)
    return pod


def approve_and_await_start(cli: Cli, node: Node, namespace: str, workload: str) -> None:
    cli("approve", "sign-off", "-n", namespace, "--workload", workload, "--version", "1")

    def is_ready() -> bool:
        pod = only_pod(node, namespace, workload)
        equal("conditions", (condition(pod, PASSED), condition(pod, "Ready")), ("True", "True"))
        return True

    until(f"{workload} to serve", is_ready)


def gate_a_workload_without_webhook(cli: Cli, node: Node, namespace: str) -> None:
    """Check agents that run outside the cluster, where the API server does not call them."""
    cli.require_sign_off(namespace)
    cli.await_agents()
    node.apply(deployment(namespace, "web", schedulingGates=[GATE]))
    await_hold(node, namespace, "web")
    approve_and_await_start(cli, node, namespace, "web")
    node.kubectl("delete", "deployment", "web", "-n", namespace)
