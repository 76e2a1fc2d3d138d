"""A real kubelet, with containerd and a control plane, in one container."""

import json
from pathlib import Path
from typing import Any

from engine import Engine, expect_running
from host import TOOLS, attempt, environment, run, until
from stand_ins import StandIns

NAME = "node"

# Less than --privileged: no host devices, and /sys and /proc/sys are read-only.
PRIVILEGES = (
    "--cgroupns=private",
    *(f"--cap-add={name}" for name in ("SYS_ADMIN", "NET_ADMIN", "SYS_PTRACE")),
    "--security-opt=apparmor=unconfined",
    "--security-opt=seccomp=unconfined",
)


class Node:
    def __init__(self, engine: Engine, stand_ins: StandIns, scratch: Path) -> None:
        self.scratch = scratch
        self.container = engine.start(
            NAME,
            *PRIVILEGES,
            "--init",
            "--tmpfs=/run:exec",
            f"--volume={TOOLS}:{TOOLS}:ro",
            # Volumes, because overlays do not stack.
            "--volume=/var/lib/containerd",
            "--volume=/var/lib/kubelet",
            stand_ins.node,
        )
        self.address = engine.address(self.container)
        self.kubeconfig = scratch / "kubeconfig"
        self.kubeconfig.write_text(
            until("the API server", lambda: self.execute("cat", "/run/node/ready.kubeconfig"))
        )
        # Containers of any user mount it; the folder keeps the host's other users out.
        self.kubeconfig.chmod(0o644)
        self.load(stand_ins.pause, "docker.io/library/pause:stand-in")
        until("the node to take pods", self.takes_pods)

    def takes_pods(self) -> bool:
        expect_running(self.container)
        node = self.get("node", NAME)
        return condition(node, "Ready") == "True" and not node["spec"].get("taints")

    def execute(self, *command: str, stdin: str = "") -> str:
        expect_running(self.container)
        return run("docker", "exec", "--interactive", self.container, *command, stdin=stdin)

    def load(self, image: str, name: str) -> None:
        """Give containerd one of Docker's images, under a full name."""
        ctr = ("ctr", "--namespace=k8s.io", "images")
        pipe = 'docker save "$0" | docker exec --interactive "$@" import -'
        run("bash", "-o", "pipefail", "-c", pipe, image, self.container, *ctr)
        self.execute(*ctr, "tag", "--force", f"docker.io/{image}", name)

    def client_environment(self) -> dict[str, str]:
        return environment({"KUBECONFIG": str(self.kubeconfig), "HOME": str(self.scratch)})

    def client(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        return run(TOOLS / "bin" / program, *arguments, stdin=stdin, env=self.client_environment())

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        return self.client("kubectl", *arguments, stdin=stdin)

    def helm(self, *arguments: str | Path, stdin: str = "") -> str:
        return self.client("helm", *arguments, stdin=stdin)

    def get(self, *arguments: str) -> Any:
        return json.loads(self.kubectl("get", "--output=json", *arguments))

    def pods(self, namespace: str, *arguments: str) -> list[Any]:
        return list(self.get("pods", "--namespace", namespace, *arguments)["items"])

    def apply(self, manifest: object) -> None:
        self.kubectl("apply", "--filename=-", stdin=json.dumps(manifest))

    def create_namespace(self, name: str, *labels: str) -> None:
        self.kubectl("create", "namespace", name)
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        self.kubectl("label", "namespace", name, restricted, *labels)
        until("its service account", lambda: self.get("serviceaccount", "default", "-n", name))

    def provide_volume(self, name: str) -> None:
        """Make the volume that a storage class would."""
        folder = f"/var/lib/kubelet/{name}-volume"
        self.execute("mkdir", folder)
        here = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NAME]}]}
        volume = {
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": folder},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        }
        metadata = {"name": name}
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": volume}
        )

    def publish_services(self) -> None:
        """Tell the node's DNS server the present Services, in CoreDNS's place."""
        hosts = "".join(
            "{0} {name}.{namespace}.svc.cluster.local\n".format(
                service["spec"]["clusterIP"], **service["metadata"]
            )
            for service in self.get("services", "--all-namespaces")["items"]
            if service["spec"]["clusterIP"] != "None"
        )
        self.execute("tee", "/run/node/hosts/services", stdin=hosts)

    def save_logs(self, folder: Path) -> None:
        attempt("docker", "cp", f"{self.container}:/var/log", folder / "node")
        for kind in ("nodes", "pods", "events"):
            described = self.kubectl("get", kind, "--all-namespaces", "--output=yaml")
            (folder / f"{kind}.yaml").write_text(described)


def condition(item: Any, name: str) -> str | None:
    """Return the status of a pod's or a node's condition."""
    conditions = item["status"].get("conditions", [])
    return next((each["status"] for each in conditions if each["type"] == name), None)
