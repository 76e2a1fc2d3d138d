"""docker-compose.yml, changed only so that its network is the internal one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from engine import LABEL, inspect, logs
from fixtures import Fixtures
from host import ROOT, attempt, contains, environment, equal, first_block, run, until
from moto import Moto
from product import AGENTS, Cli, gate_a_workload_without_webhook

SERVICES = ("jaeger", "postgres", "server")


class Compose:
    def __init__(self, fixtures: Fixtures, variables: dict[str, str]) -> None:
        self.engine = engine = fixtures.engine
        override = fixtures.scratch / "compose-override.json"
        changes = {
            "services": {name: {"dns": ["127.0.0.1"]} for name in SERVICES + AGENTS},
            "networks": {"default": {"external": True, "name": engine.network}},
            "volumes": {"postgres": {"labels": {LABEL: engine.prefix}}},
        }
        override.write_text(json.dumps(changes))
        no_variables = fixtures.scratch / "empty.env"
        no_variables.touch()
        has_plugin = attempt("docker", "compose", "version").returncode == 0
        self.command = (
            *(("docker", "compose") if has_plugin else ("docker-compose",)),
            f"--project-name={engine.prefix}",
            f"--env-file={no_variables}",
            f"--file={ROOT}/docker-compose.yml",
            f"--file={override}",
        )
        images = {
            "SLIPWAY_IMAGE": fixtures.image,
            "POSTGRES_IMAGE": fixtures.stand_ins.postgres,
            "JAEGER_IMAGE": fixtures.stand_ins.collector,
        }
        self.env = environment({**images, "COMPOSE_HTTP_TIMEOUT": "300", **variables})

    def __call__(self, *arguments: str) -> str:
        return run(*self.command, *arguments, env=self.env)

    def containers(self) -> dict[str, str]:
        """Return each running service's container."""
        project = f"--filter=label=com.docker.compose.project={self.engine.prefix}"
        columns = '--format={{.Label "com.docker.compose.service"}} {{.ID}}'
        rows = run("docker", "ps", project, columns).splitlines()
        return {service: container for service, container in map(str.split, rows)}

    def up(self, *flags: str) -> Cli:
        self(*flags, "up", "--detach", "--no-build")
        server = self.containers()["server"]
        until("a healthy server", lambda: inspect(server)["State"]["Health"]["Status"] == "healthy")
        return Cli(server)


@contextmanager
def project(fixtures: Fixtures, **variables: str) -> Iterator[Compose]:
    compose = Compose(fixtures, variables)
    yield compose
    # After a failure the containers stay, until their logs have been saved.
    compose("--profile=agents", "down", "--volumes", "--timeout=1")


def test_a_spec_outlasts_a_restart_and_new_containers(fixtures: Fixtures) -> None:
    with project(fixtures) as compose:
        cli = compose.up()
        first = compose.containers()
        equal("services", sorted(first), list(SERVICES))
        published = {
            (service, binding["HostIp"], binding["HostPort"])
            for service, container in first.items()
            for bindings in (inspect(container)["HostConfig"]["PortBindings"] or {}).values()
            for binding in bindings
        }
        ports = {("server", "7447"), ("server", "7448"), ("jaeger", "16686"), ("jaeger", "4318")}
        equal("published ports", published, {(name, "127.0.0.1", port) for name, port in ports})

        applied = cli("apply", "-f", "-", stdin=(ROOT / "examples/quickstart.yaml").read_text())
        equal("what apply prints", applied.strip(), first_block("containers", "text"))
        gate = cli.get("gates", "shop")
        equal("the Gate's checks", gate["spec"]["checks"], ["database-ready", "sign-off"])
        until("a trace from the server", lambda: "slipway-server" in logs(first["jaeger"]))
        contains("the collector's log", logs(first["jaeger"]), "POST /v1/traces")

        compose("restart", "postgres", "server")
        cli.await_server()
        equal("the Gate after a restart", cli.get("gates", "shop"), gate)

        compose("stop", "postgres", "server")
        equal("the server's exit code", inspect(first["server"])["State"]["ExitCode"], 0)
        compose("down", "--timeout=1")
        equal("containers after down", compose.containers(), {})
        equal("the Gate in new containers", compose.up().get("gates", "shop"), gate)


def test_the_agents_profile_gates_a_workload(fixtures: Fixtures) -> None:
    node = fixtures.node
    variables = {
        "AGENT_KUBECONFIG": str(node.kubeconfig),
        # With characters that a URL would have to escape.
        "POSTGRES_PASSWORD": "p@ss/w:rd#",
        **Moto(node.address).environment,
    }
    with project(fixtures, **variables) as compose:
        cli = compose.up("--profile=agents")
        equal("services", sorted(compose.containers()), sorted(SERVICES + AGENTS))
        node.create_namespace("compose")
        gate_a_workload_without_webhook(cli, node, "compose")
