"""Stand-ins for the public images, so that the tests need no registry."""

import os
import re
import tomllib
from functools import cached_property
from pathlib import Path

import debian
from compiled import release_units
from engine import Engine
from host import HERE, ROOT, TARGET, TOOLS, run
from rootfs import PATH, image

FILES = HERE / "stand-ins"
CONDA = TOOLS / "conda"


class StandIns:
    """Each property makes its image at first use, and returns its name."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def tag(self, name: str) -> str:
        return f"{self.engine.prefix}/{name}:stand-in"

    @cached_property
    def rust(self) -> str:
        """The host's toolchain, with its crates and compiled dependencies at the same paths."""
        tag = self.tag("rust")
        compiled = release_units(with_own_libraries=True)
        sysroot = Path(run("rustc", "--print", "sysroot"))
        home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
        env = {
            "PATH": f"/opt/rust/bin:{PATH}",
            "CARGO_HOME": str(home),
            "CARGO_NET_OFFLINE": "true",
            "CARGO_TARGET_DIR": str(TARGET),
        }
        locked = tomllib.loads((ROOT / "Cargo.lock").read_text())["package"]
        crates = {f"{package['name']}-{package['version']}" for package in locked}
        with image(self.engine, tag, env=env) as root:
            root.system(debian.tree("gcc", "libc6-dev", "busybox-static"))
            root.link("/usr/bin/cc", "gcc")
            for part in ("bin/cargo", "bin/rustc", "lib"):
                root.copy(sysroot / part, f"/opt/rust/{part}")
            root.copy(home / "registry/index")
            for path in [*home.glob("registry/cache/*/*"), *home.glob("registry/src/*/*")]:
                if path.name.removesuffix(".crate") in crates:
                    root.copy(path)
            for path in compiled:
                root.copy(path)
        return tag

    def prebuilt(self, binary: Path) -> str:
        """A Rust image whose `cargo install` hands over the given binary, and compiles nothing."""
        tag = self.tag("prebuilt")
        with image(self.engine, tag) as root:
            root.system(debian.tree("busybox-static"))
            root.script(FILES / "cargo.sh", "cargo")
            root.copy(binary, "/prebuilt/slipway")
        return tag

    @cached_property
    def runtime(self) -> str:
        """Like distroless/cc: glibc, libgcc and CA certificates, and no shell."""
        tag = self.tag("runtime")
        authorities = debian.tree("ca-certificates").glob("usr/share/ca-certificates/*/*.crt")
        with image(self.engine, tag) as root:
            root.system(debian.tree("libc6", "libgcc-s1"))
            bundle = "".join(path.read_text() for path in sorted(authorities))
            root.write("/etc/ssl/certs/ca-certificates.crt", bundle)
        return tag

    @cached_property
    def postgres(self) -> str:
        tag = self.tag("postgres")
        programs = [CONDA / "bin" / name for name in ("initdb", "pg_isready", "postgres", "psql")]
        modules = [CONDA / "lib" / name for name in ("dict_snowball.so", "plpgsql.so")]
        linked = re.findall(r"=> (/.*) \(", run("ldd", *programs))
        libraries = {Path(os.path.normpath(path)) for path in linked}
        env = {"PATH": f"{CONDA}/bin:{PATH}", "PGDATA": "/var/lib/postgresql/18/docker"}
        with image(self.engine, tag, entrypoint=["docker-entrypoint.sh"], env=env) as root:
            root.system(debian.tree("busybox-static", "libc6", "libnss-wrapper"))
            root.script(FILES / "postgres.sh", "docker-entrypoint.sh")
            root.write("/etc/passwd", "root:x:0:0::/:/bin/sh\npostgres:x:999:999::/tmp:/bin/sh\n")
            root.write("/etc/group", "root:x:0:\npostgres:x:999:\n")
            root.folder("/var/lib/postgresql", 0o1777)
            root.folder("/var/run/postgresql", 0o1777)
            for path in [*programs, *modules, *sorted(libraries)]:
                if path.is_relative_to(CONDA):
                    root.copy(path)
            share = CONDA / "share"
            for pattern in ("*.bki", "*.sql", "*.sample", "*.txt", "extension", "tsearch_data"):
                for path in share.glob(pattern):
                    root.copy(path)
            root.copy(share / "timezonesets")
            root.copy(share / "zoneinfo")
        return tag

    @cached_property
    def collector(self) -> str:
        """In Jaeger's place: logs the text in whatever is posted to the OTLP port."""
        tag = self.tag("collector")
        listen = ["nc", "-ll", "-p", "4318", "-e", "/usr/local/bin/collect"]
        with image(self.engine, tag, entrypoint=listen) as root:
            root.system(debian.tree("busybox-static"))
            root.script(FILES / "collect.sh", "collect")
        return tag

    @cached_property
    def pause(self) -> str:
        """A pod's sandbox; with busybox's commands, it is also the tests' workload."""
        tag = self.tag("pause")
        with image(self.engine, tag, entrypoint=["sleep", "inf"]) as root:
            root.system(debian.tree("busybox-static"))
        return tag

    @cached_property
    def python(self) -> str:
        """Like python:alpine: the interpreter, and busybox's commands."""
        tag = self.tag("python")
        with image(self.engine, tag) as root:
            root.system(debian.tree("python3", "busybox-static"))
            root.link("/usr/local/bin/python", "/usr/bin/python3")
        return tag

    @cached_property
    def kube_scheduler(self) -> str:
        tag = self.tag("kube-scheduler")
        with image(self.engine, tag) as root:
            root.system(debian.tree("libc6", "libgcc-s1"))
            root.copy(CONDA / "bin/kube-scheduler", "/usr/local/bin/kube-scheduler")
        return tag

    @cached_property
    def node(self) -> str:
        """containerd and its helpers. Kubernetes and moto come from the mounted tools folder."""
        tag = self.tag("node")
        runtime = ("containerd", "runc", "containernetworking-plugins", "iptables", "dnsmasq-base")
        env = {"PATH": f"{PATH}:{TOOLS}/bin"}
        with image(self.engine, tag, entrypoint=["node"], env=env) as root:
            root.system(debian.tree(*runtime, "bash", "busybox-static", "mount"))
            root.script(FILES / "node.sh", "node")
            for name in ("containerd.toml", "kubelet.yaml", "kube-proxy.yaml", "cni/pods.conflist"):
                root.copy(FILES / name, f"/etc/node/{name}")
            for suffix in ("", "-save", "-restore"):
                root.link(f"/usr/local/bin/iptables{suffix}", "/usr/sbin/xtables-legacy-multi")
            root.write("/etc/passwd", "root:x:0:0::/root:/bin/sh\n")
            root.write("/etc/group", "root:x:0:\n")
            root.write("/etc/nsswitch.conf", "hosts: files\n")
            root.write("/etc/machine-id", "0" * 31 + "1\n")
        return tag
