"""The score of a sweep, with a bounded number of its outcomes kept as evidence."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from parity_harness.case import Case, Note
from parity_harness.comparison import Outcome
from parity_harness.request import Waiver
from parity_harness.result import Count

# The headline difference is comparable with that of a plain float32 script: far-out losses reach 1e36.
_HEADLINE_LIMIT = 100.0
# Once this many failures of one kind and dtype have survived the closer look, more are counted without it.
_CONFIRMATIONS = 4
_KEPT_FAILURES, _KEPT_ELEMENTS, _KEPT_MATCHES, _SHORT = 400, 2_000_000, 50, 300


@dataclass
class Tally:
    """`failed` counts by invariance ("" is accuracy), kind and dtype. `metrics` are the names on each side."""

    regimes: dict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    invariances: dict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    failed: Counter[tuple[str, str | None, str]] = field(default_factory=Counter)
    set_aside: Counter[str] = field(default_factory=Counter)
    tokens_set_aside: Counter[str] = field(default_factory=Counter)
    waived: Counter[Waiver] = field(default_factory=Counter)
    max_abs_diff: float = 0.0
    max_abs_diff_any: float = 0.0
    cast_down: bool = False
    output_dtypes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    metrics: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    hazards: dict[str, str] = field(default_factory=dict)
    notes: dict[str, tuple[Note, Outcome]] = field(default_factory=dict)
    failures: list[Outcome] = field(default_factory=list)
    matches: list[Outcome] = field(default_factory=list)
    probes: list[Outcome] = field(default_factory=list)
    first_case: Case | None = None

    def add(self, outcome: Outcome) -> None:
        """Count what holds for accuracy and invariances alike."""
        self.cast_down |= outcome.as_float32 and outcome.status == "match"
        self.waived.update(outcome.waivers)
        if outcome.check and outcome.status in ("match", "fail"):
            _count(self.invariances[outcome.check], outcome)
        if outcome.status == "fail":
            room = len(self.failures) < _KEPT_FAILURES and sum(o.case.size for o in self.failures) < _KEPT_ELEMENTS
            self.failures += [outcome] if room or not self.is_familiar(outcome) else []
            self.failed[_kind(outcome)] += 1

    def add_case(self, outcome: Outcome) -> None:
        """Count a case as compared, or as set aside. A probe is never counted as a match."""
        case = outcome.case
        self.probes += [outcome] if case.probe else []
        if outcome.set_aside:
            self.tokens_set_aside[case.regime] += outcome.set_aside
        counted = ("match", "fail") if not case.probe else ("fail",) if case.is_finite else ()
        if outcome.status in counted:
            self._add_compared(outcome)
            return
        self.set_aside["hazard" if case.probe else outcome.status] += 1
        if outcome.status == "hazard" and case.regime != "steered":
            self.hazards.setdefault(case.probe or f"some cases of the regime {case.regime}", outcome.hazard)

    def is_familiar(self, failure: Outcome) -> bool:
        return self.failed[_kind(failure)] >= _CONFIRMATIONS

    def note(self, note: Note, outcome: Outcome) -> None:
        self.notes.setdefault(f"{note.kind} {note.subject}", (note, outcome))

    def _add_compared(self, outcome: Outcome) -> None:
        case, observed, expected = outcome.case, outcome.observed, outcome.expectation.observation
        assert expected.value is not None
        _count(self.regimes[case.regime], outcome)
        difference = outcome.judgment.difference
        self.max_abs_diff_any = max(self.max_abs_diff_any, difference)
        if (
            case.dtype == "float32"
            and difference > self.max_abs_diff
            and np.abs(expected.value).max() <= _HEADLINE_LIMIT
        ):
            self.max_abs_diff = difference
        for note in observed.notes:
            self.note(note, outcome)
        if observed.value is None:
            return
        self.output_dtypes[case.dtype].add(observed.dtype)
        self.metrics[0].update(expected.metrics)
        self.metrics[1].update(observed.metrics)
        if observed.form != expected.form:
            message = f"The adapter returns {observed.form}, and the trainer would crash: it unpacks {expected.form}."
            self.note(Note("crash", "form", message), outcome)
        is_evidence = outcome.status == "match" and case.dtype == "float64" and 1 < case.size < _SHORT
        self.matches += [outcome] if is_evidence and len(self.matches) < _KEPT_MATCHES else []


def _kind(outcome: Outcome) -> tuple[str, str | None, str]:
    return outcome.check, outcome.judgment.kind, outcome.case.dtype


def _count(count: Count, outcome: Outcome) -> None:
    count.run += 1
    if outcome.status == "match":
        count.matched += 1
        count.share = max(count.share, outcome.judgment.share)
