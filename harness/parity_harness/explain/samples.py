"""Chooses the failures that a cause is tested on, and tells apart those that have another cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity_harness.judge.comparison import Comparison
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case

SAMPLE_SIZE = 10
# The trainer's own dtype makes the best example.
_DTYPE_RANK = {"float32": 0, "float64": 1}
# The cases that a cause is tested on may be this many times as large as the smallest.
_SIZE_FACTOR = 40


@dataclass(frozen=True)
class Sampler:
    """`pinned` options are in every case, so they set no case apart."""

    comparison: Comparison
    pinned: Collection[str]

    def sample(self, failures: Sequence[Outcome], *, certain: bool) -> list[Outcome]:
        """Return the plainest failure of the commonest kind, then a spread of others, each confirmed.

        `certain` means that the sweep confirmed some of them. Otherwise all may prove to be rounding.
        """
        if not failures:
            return []
        comparison = self.comparison
        commonest = Counter(outcome.judgment.kind for outcome in failures).most_common(1)[0][0]

        def rank(outcome: Outcome) -> tuple[int, bool, bool, float]:
            is_unusual = not comparison.problem.is_ordinary(outcome.case)
            case = outcome.case
            size = case.size if comparison.interface.tokens(case) else np.inf  # no run has a batch of length 0
            return _DTYPE_RANK.get(case.dtype, 2), is_unusual, outcome.judgment.kind != commonest, size

        ranked = sorted(failures, key=rank)
        smallest = next((seen for seen in map(comparison.decide, ranked) if seen.status == "fail"), None)
        if smallest is None:  # a second look needs a second call, which a candidate with state may answer differently
            return ranked[:1] if certain else []
        # Packed cases hide their sequences, and steered ones sit on the candidate's thresholds: both blur a test.
        plain = [item for item in failures if item.case.regime not in ("packed", "steered")] or failures
        precise = [item for item in plain if item.case.dtype in _DTYPE_RANK] or plain
        short = [item for item in precise if item.case.size <= _SIZE_FACTOR * max(smallest.case.size, 8)] or [smallest]
        others = [
            self._sharpest(short[at]) for at in np.unique(np.linspace(0, len(short) - 1, SAMPLE_SIZE).astype(int))
        ]
        return [smallest, *(item for item in others if item.status == "fail" and item.relation == smallest.relation)]

    def extras(self, case: Case) -> set[str]:
        """Return the options and the optional inputs that a case has, and could do without. A recording's cannot."""
        if not self.comparison.reference.is_live:
            return set()
        interface = self.comparison.interface
        needed = {*self.pinned, *(option.name for option in interface.options if option.required)}
        return {field.name for field in interface.present(case) if field.optional} | (case.options.keys() - needed)

    def beyond_reach(self, failures: Sequence[Outcome], smallest: Case) -> list[Outcome]:
        """Return the failures that lack what `smallest` needs to fail. One option may stand in for another."""
        needs = self.extras(smallest)
        if needs & smallest.options.keys():
            needs |= {option.name for option in self.comparison.interface.options}
        return [outcome for outcome in failures if needs and not needs & self.extras(outcome.case)]

    def without(self, outcome: Outcome, extras: Collection[str]) -> Outcome | None:
        """Drop some options and inputs. Return the outcome if the case fails even so."""
        if not extras:
            return None
        arrays = {name: array for name, array in outcome.case.arrays.items() if name not in extras}
        options = {name: value for name, value in outcome.case.options.items() if name not in extras}
        result = self.comparison.evaluate(replace(outcome.case, arrays=arrays, options=options), outcome.invariance)
        return result if result.status == "fail" and result.relation == outcome.relation else None

    def _sharpest(self, outcome: Outcome) -> Outcome:
        """Confirm a failure, in float64 if it shows there, where a wrong cause has the least room to fit."""
        comparison = self.comparison
        if comparison.reference.is_live and outcome.case.dtype != "float64" and "float64" in comparison.rules.dtypes:
            precise = comparison.evaluate(replace(outcome.case, dtype="float64"), outcome.invariance)
            if precise.status == "fail":
                return precise
        return comparison.decide(outcome)
