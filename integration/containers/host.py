"""Paths, commands, waits and assertions."""

import os
import shlex
import subprocess
import time
import tomllib
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TOOLS = Path(os.environ["SLIPWAY_TOOLS"]).resolve()
TARGET = Path(os.environ["CARGO_TARGET_DIR"]).resolve()
VERSION: str = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
PATIENCE = float(os.environ.get("SANDBOX_PATIENCE", "240"))


class Failure(Exception):
    """A failed command, wait or assertion."""


class Hopeless(Failure):
    """A failure that waiting longer cannot mend."""


def environment(extra: Mapping[str, str] = {}) -> dict[str, str]:
    """Return an environment without the caller's servers, clusters, proxies and AWS account."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in ("PATH", "HOME") or name.startswith("DOCKER_")
    }
    return {**kept, **extra}


def attempt(
    *command: str | Path,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    timeout: float = 2 * PATIENCE,
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            input=stdin,
            env=env,
            cwd=cwd,
            timeout=timeout,
            capture_output=True,
            text=True,
            errors="replace",
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        raise Failure(str(error)) from None


def run(
    *command: str | Path, stdin: str = "", env: Mapping[str, str] | None = None, cwd: Path = ROOT
) -> str:
    """Return the output of a command that must succeed."""
    result = attempt(*command, stdin=stdin, env=env, cwd=cwd)
    if result.returncode != 0:
        raise Failure(
            f"{shlex.join(map(str, command))} exited with status {result.returncode}\n"
            f"{result.stdout}{result.stderr}"
        )
    return result.stdout.strip()


def build(*command: str | Path, env: Mapping[str, str] = {}, cwd: Path = ROOT) -> None:
    """Run a command that may compile: it shows its progress and has no time limit."""
    status = subprocess.call(command, env={**os.environ, **env}, cwd=cwd, stdin=subprocess.DEVNULL)
    if status != 0:
        raise Failure(f"{shlex.join(map(str, command))} exited with status {status}")


def fetch(url: str, body: bytes | None = None, headers: Mapping[str, str] = {}) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, body, dict(headers)), timeout=60) as response:
            content: bytes = response.read()
    except OSError as error:
        raise Failure(f"{url}: {error}") from None
    return content.decode()


def until[T](what: str, condition: Callable[[], T | None]) -> T:
    """Return the condition's first true value. A Failure inside it means "not yet"."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            if value := condition():
                return value
            last = repr(value)
        except Hopeless:
            raise
        except Failure as failure:
            last = str(failure)
        if time.monotonic() > deadline:
            raise Failure(f"waited {PATIENCE:.0f}s for {what}; last seen: {last}")
        time.sleep(0.5)


def equal(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise Failure(f"{what}: expected {expected!r}, found {actual!r}")


def contains(what: str, text: str, part: str) -> None:
    if part not in text:
        raise Failure(f"{what}: expected {part!r} in\n{text}")


def first_block(page: str, language: str) -> str:
    """Return the first block of code in that language on a page of the manual."""
    text = (ROOT / f"docs/{page}.md").read_text()
    return text.split(f"```{language}\n")[1].split("```")[0].strip()
