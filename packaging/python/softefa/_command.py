"""Finds the command, and asks it things."""

from __future__ import annotations

import functools
import json
import os
import shutil
import subprocess
from importlib import metadata
from typing import Any


class Error(Exception):
    """softefa has refused something, or has failed a run. The message is its own."""


@functools.cache
def path() -> str:
    """Return the command that came with this package, even if its environment is not activated."""
    files = [file for found in metadata.distributions(name="softefa") for file in found.files or []]
    own = (os.path.normpath(file.locate()) for file in files if file.name == "softefa")
    command = next(filter(os.path.isfile, own), None) or shutil.which("softefa")
    if not command:
        raise Error("the softefa command is neither beside this package nor on PATH")
    return command


def ask(fabric: str, *words: str) -> str:
    """Run a subcommand on the fabric in that directory, and return its output."""
    command = [path(), *words]
    environment = {**os.environ, "SOFTEFA_FABRIC": fabric}
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode:
        raise Error(result.stderr.decode(errors="replace").strip())
    return result.stdout.decode(errors="replace")


def status(fabric: str) -> dict[str, Any]:
    parsed: dict[str, Any] = json.loads(ask(fabric, "status", "--json"))
    return parsed
