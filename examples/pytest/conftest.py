"""The `fabric` fixture gives each test its own fabric, so that parallel tests share no limits or counters."""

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
        """Return the environment variables with which a process runs on the given node."""
        return {**os.environ, **self._ask("env", "--node", node)}

    def counter(self, node: str, name: str) -> int:
        """Return one of the `hw_counters`, summed over the node's cards."""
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
