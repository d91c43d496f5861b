"""Runs programs on emulated EFA cards. The manual's page docs/python.md describes this package."""

from ._command import Error
from ._fabric import Fabric, Hang, Node
from ._results import Amount, Finding, Traffic

__all__ = ["Amount", "Error", "Fabric", "Finding", "Hang", "Node", "Traffic"]
