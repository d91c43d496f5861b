"""The `fabric` fixture: each test gets a fabric of its own, so parallel tests share no limits."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

import pytest


class Fabric:
    def __init__(self, directory: str) -> None:
        self.directory = directory

    def _ask(self, *arguments: str) -> Any:
        return json.loads(subprocess.check_output(["softefa", *arguments, "--json", "--fabric", self.directory]))

    def env(self, node: str) -> dict[str, str]:
        """The environment for a process on that node."""
        return {**os.environ, **self._ask("env", "--node", node)}

    def counter(self, node: str, name: str) -> int:
        """Summed over the node's cards."""
        return sum(card["counters"][name] for card in self._ask("status")["cards"] if card["node"] == node)


@pytest.fixture
def fabric() -> Iterator[Fabric]:
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(["softefa", "serve", "--fabric", directory]) as hub,
    ):
        try:
            yield Fabric(directory)
        finally:
            hub.terminate()
