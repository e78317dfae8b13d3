"""What a preflight gathers as it goes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parity_cli.preflight.document import Key
from parity_cli.preflight.findings import Finding


@dataclass
class Outcome:
    """`applied` counts the checks, `keys` are the config's keys that were read, and `skipped` says why, by rule."""

    applied: int = 0
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    keys: dict[Key, Any] = field(default_factory=dict)
    files: list[Mapping[str, Any]] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    variables: dict[str, Any] = field(default_factory=dict)
