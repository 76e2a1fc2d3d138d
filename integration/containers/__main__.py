"""Tests Slipway in containers. Run it with `make test-containers`."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import test_binaries
import test_compose
import test_image
import test_node
import test_trial
from fixtures import Fixtures, debug_binary
from host import Failure, attempt

type Test = Callable[[Fixtures], None]

STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make test-containers ARGS=", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="run the tests whose names hold this")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--quick",
        action="store_true",
        help="put the debug build in the image; leave out the archive and cargo install",
    )
    source.add_argument("--binary", type=Path, help="the same, with this binary")
    return parser.parse_args()


def collect(compiles: bool, part: str) -> dict[str, Test]:
    # The charts come last: their admission policy lets no other agent release a pod.
    binaries = [test_binaries] if compiles else []
    modules = [test_image, test_compose, *binaries, test_trial, test_node]
    tests = {
        f"{module.__name__.removeprefix('test_')}::{name.removeprefix('test_')}": test
        for module in modules
        for name, test in vars(module).items()
        if name.startswith("test_")
    }
    return {name: test for name, test in tests.items() if part in name}


def save_logs(fixtures: Fixtures) -> None:
    folder = Path(tempfile.mkdtemp(prefix="slipway-container-logs-"))
    with suppress(Failure):
        fixtures.engine.save_logs(folder)
        if "node" in vars(fixtures):
            fixtures.node.save_logs(folder)
    print(f"logs are in {folder}")


def run_tests(tests: dict[str, Test], fixtures: Fixtures) -> bool:
    """Stop at the first failure, since later tests would inherit what it left."""
    for passed, (name, test) in enumerate(tests.items()):
        print(f"test {name} ...", flush=True)
        start = time.monotonic()
        try:
            test(fixtures)
        except Exception:
            traceback.print_exc()
            save_logs(fixtures)
            print(f"test {name} FAILED; the {len(tests) - passed - 1} after it did not run")
            print(f"containers: {passed} passed, 1 failed")
            return False
        print(f"test {name} ok ({time.monotonic() - start:.0f}s)")
    print(f"containers: {len(tests)} passed, 0 failed")
    return True


def handle_stops(handler: Callable[..., object] | signal.Handlers) -> None:
    for number in STOPS:
        signal.signal(number, handler)


def main() -> bool:
    arguments = parse_arguments()
    tests = collect(not (arguments.quick or arguments.binary), arguments.filter)
    if not tests:
        raise Failure(f"no test's name holds {arguments.filter!r}")
    if not shutil.which("docker") or attempt("docker", "info").returncode != 0:
        raise Failure("these tests need a Docker engine, and none answers")
    if not shutil.which("apt-get"):
        raise Failure("these tests make their images from the host's packages, and need Debian")

    handle_stops(signal.default_int_handler)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slipway-")))
        binary = debug_binary(scratch) if arguments.quick else arguments.binary
        fixtures = Fixtures(scratch, stack, binary)
        stack.callback(fixtures.engine.remove_all)
        # A second Ctrl-C must not cut the removal short.
        stack.callback(handle_stops, signal.SIG_IGN)
        fixtures.engine.create_network()
        return run_tests(tests, fixtures)


try:
    sys.exit(0 if main() else 1)
except Failure as failure:
    sys.exit(f"error: {failure}")
except KeyboardInterrupt:
    print("interrupted", file=sys.stderr)
    sys.exit(130)
