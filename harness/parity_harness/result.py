"""What the worker sends back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from parity_harness.case import Array, Case, Observation
from parity_harness.interface import Interface
from parity_harness.origin import Origin
from parity_harness.request import Waiver
from parity_harness.rules import Rules
from parity_harness.stored import Counterexample


@dataclass(frozen=True)
class Progress:
    what: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Cause:
    """What the evidence is consistent with. `kind` is a stable word for programs, and `text` is for people."""

    kind: str
    text: str
    where: tuple[str, int] | None = None


@dataclass(frozen=True)
class Example:
    """A finding's smallest case. For an invariance, `expected` is the candidate's own plain call."""

    case: Case
    check: str
    expected: Observation
    observed: Observation


@dataclass(frozen=True)
class Finding:
    """One cause of disagreement. `region` says where the sides differ when no cause fits."""

    judgment: str
    message: str
    cause: Cause | None = None
    region: str = ""
    example: Example | None = None
    counterexample: Counterexample | None = None


@dataclass
class Count:
    """Cases that were compared, how many of them matched, and the largest share of an allowance that a match used."""

    run: int = 0
    matched: int = 0
    share: float = 0.0


@dataclass(frozen=True)
class Branch:
    """A comparison, clamp or selection that a side ran, and whether the cases made it go both ways."""

    side: str
    file: str
    line: int
    op: str
    both_ways: bool


@dataclass(frozen=True)
class DisagreementMap:
    """`cells[sign][trainer, sampler]` is 0 for agreement, plus 1 if the value differs and 2 if the gradient does.

    It is -1 where nothing can be said.
    """

    probabilities: tuple[float, ...]
    cells: dict[int, Array]
    options: dict[str, Any]


@dataclass(frozen=True)
class Provenance:
    versions: dict[str, str]
    requested_device: str
    device: str
    architecture: str | None
    tf32: bool
    upstream_files: dict[str, str]
    candidate_files: dict[str, str]
    output_dtypes: dict[str, list[str]]
    cast_down: bool


@dataclass(frozen=True)
class Compared:
    """The result of a check, a diff or a replay. `set_aside` counts cases, by the reason they were not compared."""

    origin: Origin
    interface: Interface
    rules: Rules
    candidate_file: str
    candidate_line: int | None
    provenance: Provenance
    regimes: dict[str, Count]
    invariances: dict[str, Count]
    set_aside: dict[str, int]
    tokens_set_aside: dict[str, int]
    max_abs_diff: float
    max_abs_diff_any: float
    findings: tuple[Finding, ...]
    warnings: tuple[str, ...]
    hazards: dict[str, str]
    unchecked: tuple[str, ...]
    waived: dict[Waiver, int] = field(default_factory=dict)
    branches: tuple[Branch, ...] = ()
    map: DisagreementMap | None = None

    @property
    def run(self) -> int:
        return sum(count.run for count in self.regimes.values())

    @property
    def matched(self) -> int:
        return sum(count.matched for count in self.regimes.values())


@dataclass(frozen=True)
class Diffed:
    compared: Compared
    metrics_added: tuple[str, ...]
    metrics_removed: tuple[str, ...]
    metrics_changed: tuple[str, ...]
    hazards_changed: tuple[str, ...]


@dataclass(frozen=True)
class Mutant:
    """`fate` is how the sweep killed it, or `survived`, or `not run` if the sweep never reached its code."""

    file: str
    line: int
    change: str
    fate: str


@dataclass(frozen=True)
class Audited:
    clean: Compared
    mutants: tuple[Mutant, ...] = ()
