"""A fabric is a `softefa run` whose command waits. Programs join it by taking that command's environment."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from . import _command, _results
from ._command import Error
from ._results import Finding, Traffic

Command = Sequence[Union[str, "os.PathLike[str]"]]

WAITING_COMMAND = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read(1)"
#: A run adds to these lists, and a test may change them after that.
LISTS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "ASAN_OPTIONS")
#: This is `TCP_LISTEN` in `netinet/tcp.h`, as `/proc/net/tcp` shows it.
LISTENING = "0A"


class Hang(subprocess.TimeoutExpired):
    """A program has not ended in time. `waits` says what everyone was waiting for, the likeliest cause first."""

    def __init__(self, cmd: Command, timeout: float, waits: list[str], output: Any = None, stderr: Any = None) -> None:
        super().__init__(cmd, timeout, output, stderr)
        self.waits = waits

    def __str__(self) -> str:
        head = f"{shlex.join(map(os.fspath, self.cmd))} timed out after {self.timeout:g} s"
        if not self.waits:
            return f"{head}, and nothing was waiting for a card"
        return f"{head}; the likeliest cause: " + "\n".join(self.waits)


class Fabric:
    """An emulated network of its own. The arguments are the options of `softefa run` with the same names."""

    def __init__(
        self,
        *,
        nodes: int = 2,
        instance: str | os.PathLike[str] | None = None,
        cards: int | None = None,
        gpus: bool = False,
        check: bool = True,
        chaos: bool = False,
        seed: int | None = None,
        faults: str | Sequence[str] = (),
        allow: str | Sequence[str] = (),
        require: str | Sequence[str] = (),
        options: str | Sequence[str] = (),
    ) -> None:
        values = {"nodes": nodes, "instance": instance and os.fspath(instance), "cards": cards, "seed": seed}
        lists = {"fault": faults, "allow": allow, "require": require}
        words = [f"--{name}={value}" for name, value in values.items() if value is not None]
        words += [f"--{name}" for name, is_on in {"gpus": gpus, "check": check, "chaos": chaos}.items() if is_on]
        words += [f"--{name}={it}" for name, all_ in lists.items() for it in ([all_] if isinstance(all_, str) else all_)]
        words += shlex.split(options) if isinstance(options, str) else options

        self._nodes = nodes
        self._processes: list[subprocess.Popen[Any]] = []
        self._report: dict[str, Any] | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="softefa-")
        self._log, self._report_file = Path(self._scratch.name, "log"), Path(self._scratch.name, "report.json")
        #: Give this to `softefa status --fabric` or `softefa top --fabric`.
        self.directory = os.path.join(self._scratch.name, "fabric")
        #: After `close`, this is what the run printed at its end.
        self.summary = ""

        self._own_environment = dict(os.environ)
        words += ["--node=node0", f"--fabric={self.directory}", f"--report={self._report_file}"]
        command = [_command.path(), "run", *words, "--", sys.executable, "-ISc", WAITING_COMMAND]
        with self._log.open("wb") as log:
            # Ctrl-C must not end the run before the test has asked it what went wrong.
            self._run = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )
        assert self._run.stdout
        line = self._run.stdout.readline()
        if not line:
            self.close()
        self._run_environment: dict[str, str] = json.loads(line)

    def __enter__(self) -> Fabric:  # noqa: PYI034 (Python 3.9 has no Self.)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Error) if kind else contextlib.nullcontext():
            self.close()

    def close(self) -> None:
        """End the programs and the fabric. Raise `Error` if `check` or `require` fails the run."""
        if self._run.returncode is not None:
            return
        for process in self._processes:
            _kill(process)
        # A child that this process has forked may hold the pipe open, so its end must not be the signal.
        self._run.communicate(b"\n")
        self.summary = self._log.read_text(errors="replace").strip()
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            self._report = json.loads(self._report_file.read_bytes())
        self._scratch.cleanup()
        if self._run.returncode:
            raise Error(self.summary or f"softefa ended with status {self._run.returncode}")

    def node(self, number: int) -> Node:
        if not 0 <= number < self._nodes:
            raise IndexError(f"there is no node{number}, since the fabric has nodes={self._nodes}")
        return Node(self, f"node{number}")

    @contextlib.contextmanager
    def fault(self, *rules: str) -> Iterator[None]:
        """Put fault rules in force for the length of a `with` block."""
        ids = _command.ask(self.directory, "fault", "add", "--", *rules).split()
        try:
            yield
        finally:
            _command.ask(self.directory, "fault", "clear", *ids)

    def traffic(self, source: Node | None = None, target: Node | None = None) -> Traffic:
        """Return what has crossed the cards. `source` posted the requests, even the reads."""
        return _results.traffic_of(self._status(), source.name if source else None, target.name if target else None)

    def findings(self) -> list[Finding]:
        return _results.findings_of(self._status())

    def _status(self) -> dict[str, Any]:
        return self._report or _command.status(self.directory)

    def _environment(self, base: Mapping[str, str]) -> dict[str, str]:
        environment = dict(base)
        for name, value in self._run_environment.items():
            before = self._own_environment.get(name, "")
            if name in LISTS and value != before:
                added = [it for it in value.split(":") if it not in before.split(":")]
                dropped = [it for it in before.split(":") if it not in value.split(":")]
                kept = [it for it in base.get(name, "").split(":") if it not in dropped]
                environment[name] = ":".join(filter(None, kept + added if name == "LD_PRELOAD" else added + kept))
            elif value != before or name.startswith("SOFTEFA_"):
                environment[name] = value
        return environment


class Node:
    """An emulated instance. `Fabric.node` gives one."""

    def __init__(self, fabric: Fabric, name: str) -> None:
        self._fabric = fabric
        #: This is its host name too, for the programs on the fabric.
        self.name = name

    def env(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """Return `base`, or this process's environment, with what puts a program on this node."""
        return {**self._fabric._environment(os.environ if base is None else base), "SOFTEFA_NODE": self.name}

    def start(
        self, command: Command, *, port: int | None = None, timeout: float = 60, **options: Any
    ) -> subprocess.Popen[Any]:
        """Start a program, which ends with the fabric at the latest. With `port`, wait until it listens there."""
        if isinstance(command, str) and not options.get("shell"):
            raise TypeError("give the command as a list of words")
        options |= {"env": self.env(options.get("env")), "start_new_session": True}
        process = subprocess.Popen(command, **options)
        self._fabric._processes.append(process)
        deadline = time.monotonic() + timeout
        while port and not _is_listening(port):
            if process.poll() is not None:
                raise Error(f"{command[0]} ended with status {process.returncode} before it listened on port {port}")
            if time.monotonic() > deadline:
                raise self._hang(process, command, timeout)
            time.sleep(0.01)
        return process

    def run(
        self,
        command: Command,
        *,
        timeout: float | None = None,
        check: bool = True,
        capture_output: bool = False,
        **options: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """Run a program to its end, as `subprocess.run` does. Raise `Hang` after `timeout` seconds."""
        if capture_output:
            options |= {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.start(command, **options)
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as expired:
            raise self._hang(process, command, timeout or 0, expired.output, expired.stderr) from None
        result = subprocess.CompletedProcess(command, process.returncode, output, errors)
        if check:
            result.check_returncode()
        return result

    def counter(self, name: str) -> int:
        """Return one of the `hw_counters`, summed over the node's cards."""
        return sum(card["counters"][name] for card in self._fabric._status()["cards"] if card["node"] == self.name)

    def _hang(self, process: subprocess.Popen[Any], command: Command, timeout: float, *streams: Any) -> Hang:
        waits = _results.waits_of(self._fabric._status())
        _kill(process)
        return Hang([command] if isinstance(command, str) else command, timeout, waits, *streams)


def _kill(process: subprocess.Popen[Any]) -> None:
    """End a program and its children."""
    # Once a leader has been reaped, a living process with its id is a stranger.
    if process.returncode is None or not os.path.exists(f"/proc/{process.pid}"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(BrokenPipeError), process:
        pass


def _is_listening(port: int) -> bool:
    """Look without connecting, which a server would take for its client."""
    sockets = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()]
    return any(fields[1].endswith(f":{port:04X}") and fields[3] == LISTENING for fields in sockets)
