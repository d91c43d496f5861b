"""The parts of the command's JSON, as types."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

FRAMES_SHOWN = 3


@dataclass(frozen=True)
class Amount:
    operations: int
    bytes: int


@dataclass(frozen=True)
class Traffic:
    send: Amount
    read: Amount
    write: Amount


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    count: int
    node: str
    message: str
    fix: str
    #: This has all the fields that the command gives.
    json: dict[str, Any] = field(repr=False, compare=False)

    def __str__(self) -> str:
        repeats = f" ({self.count} times)" if self.count > 1 else ""
        head = f"{self.severity}[{self.kind}] {_process(self.json)}: {self.message}{repeats}"
        sites = [f"  {site['what']} in {_stack(site['frames'])}" for site in self.json["sites"]]
        return "\n".join([head, *sites, f"  fix: {self.fix}"])


def traffic_of(status: dict[str, Any], source: str | None, target: str | None) -> Traffic:
    pairs = [pair for pair in status["traffic"] if source in (None, pair["from"]) and target in (None, pair["to"])]

    def total(operation: str) -> Amount:
        return Amount(*(sum(pair[operation][key] for pair in pairs) for key in ("operations", "bytes")))

    return Traffic(total("send"), total("read"), total("write"))


def findings_of(status: dict[str, Any]) -> list[Finding]:
    keys = ("kind", "severity", "count", "node", "message", "fix")
    return [Finding(**{key: it[key] for key in keys}, json=it) for it in status["findings"]]


def waits_of(status: dict[str, Any]) -> list[str]:
    """Return what everyone is waiting for, with the likeliest cause first."""
    lines = []
    for wait in status["waits"]:
        lines.append(wait["cause"] + (f", in {_stack(wait['frames'])}" if wait["frames"] else ""))
        if request := wait["request"]:
            what = f"a {request['operation']} of {request['bytes']} bytes on QP {wait['qp']} of {_process(wait)}"
            lines.append(f"  {what} has waited {wait['seconds']:.1f} s")
    return list(dict.fromkeys(lines))


def _process(entry: dict[str, Any]) -> str:
    return f"{entry['node']} ({entry['program']} {entry['pid'] or '?'})"


def _stack(frames: list[dict[str, Any]]) -> str:
    def name(frame: dict[str, Any]) -> str:
        place = f" ({frame['file']}:{frame['line']})" if frame["file"] else ""
        return f"{frame['function'] or frame['module']}{place}"

    with_lines = [frame for frame in frames if frame["file"]]
    return " < ".join(map(name, (with_lines or frames)[:FRAMES_SHOWN]))
