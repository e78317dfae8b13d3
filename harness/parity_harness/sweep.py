"""Runs many cases through a comparison."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from parity_harness.case import Case, Expectation, Note, Observation
from parity_harness.comparison import Comparison, Outcome
from parity_harness.judge import metric_differs
from parity_harness.tally import Tally

_BATCH_CASES, _BATCH_ELEMENTS = 64, 150_000
# The closer look needs the candidate, and so waits for its batch. Mismatches that may be mere rounding are saved up.
_DOUBTS = 12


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
            tally.add_case(glance)
            return glance
        if tally.cast_down and glance.status == "fail" and case.dtype == "float64":
            glance = comparison.as_float32(glance)
        is_settled = glance.status == "fail" and tally.is_familiar(glance) and not comparison.waivers
        outcome = glance if is_settled else comparison.examine(glance)
        tally.add(outcome)
        if not glance.check:
            tally.add_case(outcome)
            if outcome.status == "match" and not case.probe:
                self._compare_metrics(outcome)
        return outcome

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
