"""Chooses the failures that a cause is tested on, and tells apart those that have another cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity_harness.case import Case
from parity_harness.comparison import Comparison, Outcome

SAMPLE_SIZE = 10
_RANK = {"float32": 0, "float64": 1}  # the trainer's own dtype makes the best example


@dataclass(frozen=True)
class Sampler:
    """`pinned` options are in every case, so they set no case apart."""

    comparison: Comparison
    pinned: Collection[str]

    def sample(self, failures: Sequence[Outcome], *, certain: bool) -> list[Outcome]:
        """Return the smallest failure of the commonest kind, then a spread of others, each confirmed.

        `certain` means that the sweep confirmed some of them. Otherwise all may prove to be rounding.
        """
        if not failures:
            return []
        commonest = Counter(outcome.judgment.kind for outcome in failures).most_common(1)[0][0]
        ranked = sorted(failures, key=lambda o: (_RANK.get(o.case.dtype, 2), o.judgment.kind != commonest, o.case.size))
        smallest = next((seen for o in ranked if (seen := self.comparison.examine(o)).status == "fail"), None)
        if smallest is None:  # a second look needs a second call, which an adapter with state may answer differently
            return ranked[:1] if certain else []
        # Packed cases hide their sequences, and steered ones sit on the adapter's own thresholds: both blur a test.
        plain = [o for o in failures if o.case.regime not in ("packed", "steered")] or failures
        precise = [o for o in plain if o.case.dtype in _RANK] or plain
        short = [o for o in precise if o.case.size <= 40 * max(smallest.case.size, 8)] or [smallest]
        others = [
            self._sharpest(short[at]) for at in np.unique(np.linspace(0, len(short) - 1, SAMPLE_SIZE).astype(int))
        ]
        return [smallest, *(o for o in others if o.status == "fail" and o.check == smallest.check)]

    def extras(self, case: Case) -> set[str]:
        """Return the options and the optional inputs that a case has, and could do without. A recording's cannot."""
        if self.comparison.live is None:
            return set()
        interface = self.comparison.target.interface
        needed = {*self.pinned, *(option.name for option in interface.options if option.required)}
        return {field.name for field in interface.present(case) if field.optional} | (case.options.keys() - needed)

    def beyond_reach(self, failures: Sequence[Outcome], smallest: Case) -> list[Outcome]:
        """Return the failures that lack what `smallest` needs to fail. One option may stand in for another."""
        needs = self.extras(smallest)
        if needs & smallest.options.keys():
            needs |= {option.name for option in self.comparison.target.interface.options}
        return [outcome for outcome in failures if needs and not needs & self.extras(outcome.case)]

    def without(self, outcome: Outcome, extras: Collection[str]) -> Outcome | None:
        """Drop some options and inputs. Return the outcome if the case fails even so."""
        if not extras:
            return None
        arrays = {name: array for name, array in outcome.case.arrays.items() if name not in extras}
        options = {name: value for name, value in outcome.case.options.items() if name not in extras}
        result = self.comparison.evaluate(replace(outcome.case, arrays=arrays, options=options), outcome.check)
        return result if result.status == "fail" and result.check == outcome.check else None

    def _sharpest(self, outcome: Outcome) -> Outcome:
        """Confirm a failure, in float64 if it shows there, where a wrong cause has the least room to fit."""
        comparison = self.comparison
        if comparison.live and outcome.case.dtype != "float64" and "float64" in comparison.rules.dtypes:
            precise = comparison.evaluate(replace(outcome.case, dtype="float64"), outcome.check)
            if precise.status == "fail":
                return precise
        return comparison.examine(outcome)
