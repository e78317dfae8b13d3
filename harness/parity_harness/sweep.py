"""Runs many cases through a comparison, and keeps the score."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from parity_harness.case import Case, Expectation, Note, Observation
from parity_harness.comparison import Comparison, Outcome
from parity_harness.judge import metric_differs
from parity_harness.request import Waiver
from parity_harness.result import Count

# The headline difference is comparable with that of a plain float32 script: far-out losses reach 1e36.
HEADLINE_LIMIT = 100.0
_BATCH_CASES, _BATCH_ELEMENTS = 64, 150_000
# Once this many failures of one kind and dtype have survived the closer look, more are counted without it.
_CONFIRMATIONS = 4
# The closer look needs the candidate, and so waits for its batch. Mismatches that may be mere rounding are saved up.
_DOUBTS = 12
_KEPT_FAILURES, _KEPT_ELEMENTS, _KEPT_MATCHES = 400, 2_000_000, 50


@dataclass
class Tally:
    regimes: dict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    invariances: dict[str, Count] = field(default_factory=lambda: defaultdict(Count))
    set_aside: Counter[str] = field(default_factory=Counter)
    tokens_set_aside: Counter[str] = field(default_factory=Counter)
    waived: Counter[Waiver] = field(default_factory=Counter)
    max_abs_diff: float = 0.0
    max_abs_diff_any: float = 0.0
    cast_down: bool = False
    output_dtypes: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    # Failures by invariance ("" is accuracy) and kind; a bounded number of them, and of the matches, are kept.
    failed: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: list[Outcome] = field(default_factory=list)
    matches: list[Outcome] = field(default_factory=list)
    notes: dict[str, tuple[Note, Outcome]] = field(default_factory=dict)
    hazards: dict[str, str] = field(default_factory=dict)
    probes: list[Outcome] = field(default_factory=list)
    metrics: tuple[set[str], set[str]] = field(default_factory=lambda: (set(), set()))
    first_case: Case | None = None
    confirmed: Counter[tuple[str, str | None, str]] = field(default_factory=Counter)

    def note(self, note: Note, outcome: Outcome) -> None:
        self.notes.setdefault(f"{note.kind} {note.subject}", (note, outcome))


@dataclass(frozen=True)
class Sweeper:
    """`same_first` tries bitwise equality with upstream before anything dearer, which suits two upstreams."""

    comparison: Comparison
    invariances: Sequence[str]
    tally: Tally = field(default_factory=Tally)
    expect: Callable[[Case], Expectation] | None = None
    same_first: bool = False
    _doubts: list[Outcome] = field(default_factory=list)

    def run(self, cases: Iterable[Case]) -> Iterator[int]:
        """Yield the size of each batch as it is done. The candidate works on a batch while the reference does."""
        previous = None
        for batch in _batches(cases):
            self.tally.first_case = self.tally.first_case or batch[0]
            calls = [(case, check) for case in batch for check in ("", *self._checks(case))]
            calls.sort(key=lambda call: call[1] == "after_others")
            collect = self.comparison.candidate.start_observing(calls)
            if previous:
                yield self._judge(*previous)
            reference = self.comparison.reference
            prepare = reference.native if self.same_first else self.expect or reference.expect
            previous = calls, collect, {case: prepare(case) for case in batch}
        size = self._judge(*previous) if previous else 0
        self._clear_doubts()
        yield size

    def _judge(
        self,
        calls: Sequence[tuple[Case, str]],
        collect: Callable[[], list[Observation]],
        prepared: Mapping[Case, Expectation | Observation],
    ) -> int:
        plain: dict[Case, Outcome] = {}
        for (case, check), observed in zip(calls, collect(), strict=True):
            if not check:
                plain[case] = self._accuracy(case, observed, prepared[case])
            elif (first := plain[case]).status == "match":
                self._decide(self.comparison.glance(case, check, observed, first.expectation, first.observed))
        if len(self._doubts) >= _DOUBTS:
            self._clear_doubts()
        return len(plain)

    def _clear_doubts(self) -> None:
        while self._doubts:
            self._decide(self._doubts.pop(0))

    def _checks(self, case: Case) -> Sequence[str]:
        return self.invariances if case.test_invariances else ()

    def _accuracy(self, case: Case, observed: Observation, prepared: Expectation | Observation) -> Outcome:
        """Return the first glance at the case, which is what its invariances build on."""
        if isinstance(prepared, Observation):
            if _identical(observed, prepared) and not case.probe:
                return self._decide(Outcome(case, "", "match", observed, Expectation(prepared)))
            prepared = self.comparison.reference.expect(case)
        glance = self.comparison.glance(case, "", observed, prepared)
        if glance.judgment.is_numeric and not (self.tally.failures or case.test_invariances or case.dtype == "float64"):
            self._doubts.append(glance)
            return glance
        outcome = self._decide(glance)
        return outcome if outcome.case is case else glance

    def _decide(self, glance: Outcome) -> Outcome:
        comparison, tally, case = self.comparison, self.tally, glance.case
        if case.probe and not case.is_finite:  # NaN is no valid input, so it can warn and never fail
            tally.probes.append(glance)
            self._count_hazard(glance)
            return glance
        if tally.cast_down and glance.status == "fail" and case.dtype == "float64":
            glance = comparison.as_float32(glance)
        known = tally.confirmed[glance.check, glance.judgment.kind, case.dtype] >= _CONFIRMATIONS
        outcome = glance if glance.status == "fail" and known and not comparison.waivers else comparison.examine(glance)
        if case.probe:
            tally.probes.append(outcome)
        tally.cast_down |= outcome.as_float32 and outcome.status == "match"
        tally.waived.update(outcome.waivers)
        if outcome.status == "fail":
            self._keep(outcome)
        if outcome.check and outcome.status in ("match", "fail"):
            _count(tally.invariances[outcome.check], outcome)
        if not glance.check:
            self._count_accuracy(replace(outcome, status="fail") if outcome.check else outcome)
        return outcome

    def _count_accuracy(self, outcome: Outcome) -> None:
        tally, case, observed = self.tally, outcome.case, outcome.observed
        if outcome.set_aside:
            tally.tokens_set_aside[case.regime] += outcome.set_aside
        if outcome.status not in ("match", "fail") or (case.probe and outcome.status == "match"):
            self._count_hazard(outcome)
            return
        _count(tally.regimes[case.regime], outcome)
        expected = outcome.expectation.observation
        assert expected.value is not None
        if (difference := outcome.judgment.difference) > tally.max_abs_diff:
            plain = case.dtype == "float32" and np.abs(expected.value).max(initial=0.0) <= HEADLINE_LIMIT
            tally.max_abs_diff = difference if plain else tally.max_abs_diff
        tally.max_abs_diff_any = max(tally.max_abs_diff_any, difference)
        for note in observed.notes:
            tally.note(note, outcome)
        if observed.value is None:
            return
        tally.output_dtypes[case.dtype].add(observed.dtype)
        if observed.form != expected.form:
            message = (
                f"The adapter returns {observed.form}, and the trainer unpacks {expected.form}, so it would crash."
            )
            tally.note(Note("crash", "form", message), outcome)
        tally.metrics[0].update(expected.metrics)
        tally.metrics[1].update(observed.metrics)
        if outcome.status == "match":
            if len(tally.matches) < _KEPT_MATCHES and case.dtype == "float64" and 1 < case.size < 300:
                tally.matches.append(outcome)
            self._compare_metrics(outcome)

    def _count_hazard(self, outcome: Outcome) -> None:
        self.tally.set_aside["hazard" if outcome.case.probe else outcome.status] += 1
        if outcome.status == "hazard" and outcome.case.regime != "steered":
            what = outcome.case.probe or f"some cases of the regime {outcome.case.regime}"
            self.tally.hazards.setdefault(what, outcome.hazard)

    def _compare_metrics(self, outcome: Outcome) -> None:
        ours, theirs = outcome.observed.metrics, outcome.expectation.observation.metrics
        cell = self.comparison.rules.metrics
        for name in ours.keys() & theirs.keys():
            if f"metric {name}" in self.tally.notes or not metric_differs(ours[name], theirs[name], cell):
                continue
            if self.comparison.excuses_metrics(outcome.case):
                return
            message = (
                f"The metric {name!r} is {ours[name].mean():.6g} where upstream's is {theirs[name].mean():.6g}. "
                "Training is unaffected, but its curve would not compare with upstream's."
            )
            self.tally.note(Note("metric", name, message), outcome)

    def _keep(self, outcome: Outcome) -> None:
        tally, kind = self.tally, outcome.judgment.kind or ""
        tally.failed[outcome.check, kind] += 1
        tally.confirmed[outcome.check, kind, outcome.case.dtype] += 1
        room = len(tally.failures) < _KEPT_FAILURES and sum(o.case.size for o in tally.failures) < _KEPT_ELEMENTS
        if room or tally.confirmed[outcome.check, kind, outcome.case.dtype] <= _CONFIRMATIONS:
            tally.failures.append(outcome)


def _count(count: Count, outcome: Outcome) -> None:
    count.run += 1
    if outcome.status == "match":
        count.matched += 1
        count.share = max(count.share, outcome.judgment.share)


def _identical(ours: Observation, theirs: Observation) -> bool:
    if ours.value is None or theirs.trouble or ours.edited != theirs.edited:
        return False
    return np.array_equal(ours.value, theirs.value) and np.array_equal(ours.gradient, theirs.gradient)  # type: ignore[arg-type]


def _batches(cases: Iterable[Case]) -> Iterator[list[Case]]:
    """Start small, so that a run which stops at the first mismatch wastes little."""
    iterator = iter(cases)
    for limit in itertools.chain((8, 24), itertools.repeat(_BATCH_CASES)):
        batch, elements = [], 0
        for case in itertools.islice(iterator, limit):
            batch.append(case)
            if (elements := elements + case.size) > _BATCH_ELEMENTS:
                break
        if not batch:
            return
        yield batch
