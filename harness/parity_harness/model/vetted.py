"""What `vet` finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from parity_harness.model.case import Case, Observation
from parity_harness.model.function import Binding, Loaded, Machine
from parity_harness.model.gaps import Gap
from parity_harness.model.result import Count
from parity_harness.model.rules import Rules
from parity_harness.model.stored import Counterexample


@dataclass(frozen=True, eq=False)
class Breach:
    """How a case breaks a law. `message`, `harm` and `remedy` have no full stop.

    `shown` holds the numbers that show it, by the heading of their column. Shrinking keeps the `sort` as it is.
    """

    message: str
    harm: str
    remedy: str
    sort: str = ""
    shown: dict[str, Observation] = field(default_factory=dict)
    is_warning: bool = False


@dataclass(frozen=True)
class Broken:
    """A law that the function breaks, by the `trial` of that name. `case` is the smallest one, if a case shows it.

    `only_with` is empty if the default options break it. Otherwise it lists the changes to them that do.
    """

    law: str
    trial: str
    breach: Breach
    case: Case | None = None
    only_with: tuple[dict[str, Any], ...] = ()
    counterexample: Counterexample | None = None


@dataclass(frozen=True)
class Vetted:
    """`laws` counts the cases of each law that ran. `waived` holds what would be findings, but for a waiver."""

    binding: Binding
    rules: Rules
    machine: Machine
    loaded: Loaded
    laws: dict[str, Count]
    findings: tuple[Broken, ...] = ()
    warnings: tuple[Broken, ...] = ()
    waived: tuple[Broken, ...] = ()
    gaps: tuple[Gap, ...] = ()
