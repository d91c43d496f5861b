"""Puts the command into the wheel. It is built here, unless `packaging/dist.sh` gives a finished one."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommandHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        program = os.environ.get("SOFTEFA_WHEEL_PROGRAM") or self._build()
        build_data["shared_scripts"][program] = "softefa"
        if arm64 := os.environ.get("SOFTEFA_WHEEL_ARM64_PROGRAM"):
            build_data["shared_data"][arm64] = "libexec/softefa/softefa-arm64"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + os.environ.get("SOFTEFA_WHEEL_PLATFORM", f"linux_{platform.machine()}")

    def _build(self) -> str:
        if not shutil.which("cargo"):
            raise SystemExit("softefa: building from source needs cargo and gcc; install Rust, or use a wheel")
        build = ["cargo", "build", "--release", "--locked", "--package", "softefa"]
        messages = subprocess.check_output([*build, "--message-format=json-render-diagnostics"], cwd=self.root)
        programs: list[str] = [it for line in messages.splitlines() if (it := json.loads(line).get("executable"))]
        return programs[-1]
