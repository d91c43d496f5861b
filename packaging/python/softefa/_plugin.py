"""The pytest plugin: a fabric for each test that asks for one, and a card for the test process itself."""

from __future__ import annotations

import argparse
import os
import random
import shlex
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from . import _command, _results
from ._command import Error
from ._fabric import Fabric

#: These variables reach xdist's workers, and the pytest that `--softefa` starts.
SEED = "PYTEST_SOFTEFA_SEED"
IS_WITHIN_RUN = "PYTEST_SOFTEFA_WITHIN_RUN"


@dataclass
class Watch:
    """Tells which findings of a fabric are new since the last look, and which of them fail a test."""

    directory: str
    is_checked: bool
    allowed: set[str]
    #: Only this node is the test's, if one is given.
    node: str | None = None
    seen: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    has_failed: bool = False

    def look(self, report: pytest.TestReport) -> None:
        status = _command.status(self.directory)
        findings = [it for it in _results.findings_of(status) if self.node in (None, it.node)]
        counts: Counter[tuple[str, str, str]] = Counter()
        for it in findings:
            counts[it.kind, it.node, it.message] += it.count
        grown, self.seen = counts - self.seen, counts
        new = [it for it in findings if (it.kind, it.node, it.message) in grown and it.kind not in self.allowed]
        failing = [it for it in new if self.is_checked and it.severity == "misuse"]
        if failing and report.passed:
            report.outcome = "failed"
            report.longrepr = "\n".join(["softefa found misuse of the card:", *map(str, failing)])
            new = [it for it in new if it not in failing]
        self.has_failed |= report.failed
        lines = [str(it) for it in new if report.failed or not it.json["routine"]]
        if report.failed:
            lines += [f"waiting: {line}" if line[0] != " " else line for line in _results.waits_of(status)]
        if lines:
            report.sections.append((f"softefa {report.when}", "\n".join(lines)))


OF_FIXTURE = pytest.StashKey[Watch]()
OF_PROCESS = pytest.StashKey[Watch]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("softefa", "emulated EFA cards")
    group.addoption("--softefa", action="store_true", help="give the test process itself a card")
    group.addoption("--softefa-options", default="", metavar="OPTIONS", help="options of `softefa run`, for --softefa")
    group.addoption("--softefa-chaos", action="store_true", help="lose, duplicate and reorder packets")
    group.addoption("--softefa-seed", type=int, metavar="N", help="repeat the random faults of an earlier run")


def _chaos(options: argparse.Namespace) -> dict[str, Any]:
    if options.softefa_seed is not None:
        return {"chaos": options.softefa_chaos, "seed": options.softefa_seed}
    if options.softefa_chaos:
        return {"chaos": True, "seed": int(os.environ.setdefault(SEED, str(random.SystemRandom().getrandbits(32))))}
    return {}


def _allowed(kinds: str | Sequence[str], options: str | Sequence[str]) -> set[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--allow", action="append", default=[kinds] if isinstance(kinds, str) else list(kinds))
    lists = parser.parse_known_args(shlex.split(options) if isinstance(options, str) else options)[0].allow
    return {kind.strip().lower() for text in lists for kind in text.split(",")}


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    """Start again under `softefa run`, before pytest has captured a stream or imported the project."""
    options = early_config.known_args_namespace
    if options.softefa and IS_WITHIN_RUN not in os.environ:
        chaos = _chaos(options)
        words = ["--check", "--fabric=", *shlex.split(options.softefa_options)]
        words += ["--chaos"] * chaos.get("chaos", False) + [f"--seed={chaos['seed']}"] if chaos else []
        own = [os.fsdecode(word) for word in Path("/proc/self/cmdline").read_bytes().split(b"\0")[1:-1]]
        os.environ[IS_WITHIN_RUN] = "1"
        os.execv(_command.path(), ["softefa", "run", *words, "--", sys.executable, *own])
    if options.softefa and (worker := os.environ.get("PYTEST_XDIST_WORKER")):
        os.environ |= {"SOFTEFA_NODE": worker, "SOFTEFA_NODES": ""}
    yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "softefa(**arguments): describe the `fabric` of a test, as for softefa.Fabric")
    _chaos(config.option)
    if config.option.softefa:
        allowed = _allowed((), config.option.softefa_options)
        worker = os.environ.get("PYTEST_XDIST_WORKER")
        config.stash[OF_PROCESS] = Watch(os.environ["SOFTEFA_FABRIC"], True, allowed, worker)
    elif config.option.softefa_options:
        raise pytest.UsageError("--softefa-options needs --softefa; a `fabric` takes its options from the marker")


def pytest_report_header(config: pytest.Config) -> list[str]:
    chaos = _chaos(config.option)
    return [f"softefa: chaos; --softefa-seed={chaos['seed']} repeats it"] if chaos.get("chaos") else []


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: pytest.Config) -> None:
    # `-q` leaves the header out.
    for line in pytest_report_header(config) if exitstatus or config.option.verbose < 0 else []:
        terminalreporter.write_line(line)


def pytest_runtest_setup(item: pytest.Item) -> None:
    is_marked = any(marker.name == "softefa" for marker in item.own_markers)
    if is_marked and "fabric" not in getattr(item, "fixturenames", ()):
        pytest.fail("the softefa marker describes the `fabric` fixture, which this test does not take", pytrace=False)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if call.when == "call" or report.failed:
        for watch in filter(None, [item.stash.get(OF_FIXTURE, None), item.config.stash.get(OF_PROCESS, None)]):
            try:
                watch.look(report)
            except Error:
                # The fabric has ended, and its run has said what there was to say.
                continue


@pytest.fixture
def fabric(request: pytest.FixtureRequest) -> Iterator[Fabric]:
    """Give the test an emulated network of its own, which the `softefa` marker describes."""
    arguments: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("softefa"))):
        if marker.args:
            pytest.fail("the softefa marker takes only named arguments, such as nodes=2", pytrace=False)
        arguments |= marker.kwargs
    try:
        made = Fabric(**{**_chaos(request.config.option), **arguments})
    except Error as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    allowed = _allowed(arguments.get("allow", ()), arguments.get("options", ()))
    watch = request.node.stash[OF_FIXTURE] = Watch(made.directory, arguments.get("check", True), allowed)
    yield made
    try:
        made.close()
    except Error as error:
        if not watch.has_failed:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
