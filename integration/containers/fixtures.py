"""What the tests share. Each part is made when a test first asks for it."""

import re
import shlex
import subprocess
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import debian
from engine import Engine
from host import TARGET, VERSION, build, environment, run, until
from node import NAME, Node
from stand_ins import StandIns


class Fixtures:
    def __init__(self, scratch: Path, stack: ExitStack, binary: Path | None) -> None:
        self.scratch = scratch
        self.stack = stack
        self.binary = binary
        self.engine = Engine()
        self.stand_ins = StandIns(self.engine)

    @cached_property
    def registry(self) -> str:
        """The address of a registry on loopback, which Docker trusts without TLS."""
        config = self.scratch / "registry.yaml"
        config.write_text(
            "version: 0.1\n"
            "http: {addr: '127.0.0.1:0'}\n"
            f"storage: {{filesystem: {{rootdirectory: '{self.scratch}/registry'}}}}\n"
        )
        log = self.scratch / "registry.log"
        program = debian.tree("docker-registry") / "usr/bin/docker-registry"
        with log.open("w") as file:
            process = subprocess.Popen(
                [program, "serve", config], stdout=file, stderr=file, env=environment()
            )
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        listening = re.compile(r"listening on (127\.0\.0\.1:\d+)")
        return until("the registry", lambda: listening.search(log.read_text()))[1]

    @cached_property
    def image_variables(self) -> dict[str, str]:
        """What `make push-images` needs to build from stand-ins, for the test's registry."""
        stand_ins = self.stand_ins
        rust = stand_ins.prebuilt(self.binary) if self.binary else stand_ins.rust
        flags = [
            "--network=none",
            "--force-rm",
            f"--build-arg=RUST_IMAGE={rust}",
            f"--build-arg=RUNTIME_IMAGE={stand_ins.runtime}",
        ]
        registry = f"{self.registry}/{self.engine.prefix}"
        return {"REGISTRY": registry, "PLATFORMS": "", "ARGS": shlex.join(flags)}

    @cached_property
    def published(self) -> str:
        """The image's name in the registry, after `make push-images` and a pull."""
        variables = self.image_variables
        build("make", "--no-print-directory", "push-images", *map("=".join, variables.items()))
        name = f"{variables['REGISTRY']}/slipway:{VERSION}"
        run("docker", "image", "rm", name)
        run("docker", "pull", name)
        return name

    @cached_property
    def image(self) -> str:
        name = f"{self.engine.prefix}/slipway:{VERSION}"
        run("docker", "tag", self.published, name)
        return name

    @cached_property
    def node(self) -> Node:
        return Node(self.engine, self.stand_ins, self.scratch)

    def load_what_the_charts_pull(self) -> None:
        node, stand_ins = self.node, self.stand_ins
        kubernetes = node.get("node", NAME)["status"]["nodeInfo"]["kubeletVersion"]
        node.load(stand_ins.postgres, "docker.io/library/postgres:18")
        node.load(stand_ins.kube_scheduler, f"registry.k8s.io/kube-scheduler:{kubernetes}")


def debug_binary(scratch: Path) -> Path:
    """Return a stripped copy of the binary that `make test` uses, building that if need be."""
    build("make", "build")
    run("strip", "-o", scratch / "slipway", TARGET / "debug/slipway")
    return scratch / "slipway"
