"""The cases that a cause must account for, and the ways to test one against them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from parity_harness.case import Array, Case, Expectation, Observation
from parity_harness.comparison import Comparison, Outcome
from parity_harness.contract import Cell, load_contract
from parity_harness.interface import Interface
from parity_harness.judge import bounds, judge

Prediction = Callable[[Case], Expectation]


@dataclass(frozen=True)
class Evidence:
    """A cause must predict the candidate on `smallest`, on the other `failures`, and on the `matches` too."""

    comparison: Comparison
    smallest: Outcome
    failures: Sequence[Outcome]
    matches: Sequence[Outcome]
    cast_down: bool

    @property
    def interface(self) -> Interface:
        return self.comparison.target.interface

    @property
    def failing(self) -> list[Outcome]:
        return [self.smallest, *self.failures]

    @cached_property
    def upstream(self) -> Prediction:
        """Return upstream's answer to any case. Against a recording, that raises `Unanswerable` for a new one."""
        known = {outcome.case: outcome.expectation for outcome in (*self.failing, *self.matches)}
        reference = self.comparison.reference

        def answer(case: Case) -> Expectation:
            if case not in known:
                known[case] = expectation = reference.expect(case)
                if self.comparison.target.conditioning == "noise" and not expectation.observation.trouble:
                    known[case] = reference.refine(case, expectation)
            return known[case]

        return answer

    def predicts(self, prediction: Prediction) -> bool:
        """Tell whether the candidate behaves as `prediction` says, on every case at hand."""
        return all(self.agrees(o, o.observed, prediction(o.case)) for o in (*self.failing, *self.matches))

    def cured_by(self, observe: Callable[[Case], Observation]) -> bool:
        """Tell whether the candidate, run in another way, matches upstream on every case at hand."""
        return all(self.agrees(o, observe(o.case), o.expectation) for o in (*self.failing, *self.matches))

    def passes(self, case: Case) -> bool:
        return self.comparison.evaluate(case, self.smallest.check).status == "match"

    def passes_precisely(self, case: Case) -> bool:
        """As `passes`, in float64, where a change that only makes the difference small does not hide it."""
        return self.passes(replace(case, dtype="float64") if "float64" in self.comparison.rules.dtypes else case)

    def agrees(self, outcome: Outcome, observed: Observation, expected: Expectation) -> bool:
        precise, case = expected.observation, outcome.case
        if precise.value is None or precise.trouble or expected.value_scale is None:
            return False
        dtype = "float32" if case.dtype == "float64" and (self.cast_down or outcome.as_float32) else case.dtype
        cells = _explaining_cells(self.comparison.target.op_class)
        # An option that the prediction sets out of reach must not raise the floor.
        limits = bounds(cells, dtype, replace(expected, floor=outcome.expectation.floor), (precise, precise))
        if observed.gradient is None and precise.gradient is not None:
            observed = replace(observed, gradient=np.zeros_like(precise.gradient))
        return judge(observed, limits, self.comparison.target.ignored(case, precise.value)).kind is None


def combine(*parts: tuple[Array, float, Expectation]) -> Expectation:
    """Add up expectations, each with one factor for its value and one for its gradient."""
    if any(part.observation.trouble for *_, part in parts):
        return Expectation(Observation())

    def total(factors: Sequence[Any], arrays: Sequence[Any]) -> Array | None:
        if any(array is None for array in arrays):
            return None
        return np.asarray(sum(factor * array for factor, array in zip(factors, arrays, strict=True)))

    of_value, of_gradient, known = zip(*parts, strict=True)
    return replace(
        parts[0][2],
        observation=Observation(
            total(of_value, [part.observation.value for part in known]),
            total(of_gradient, [part.observation.gradient for part in known]),
        ),
        value_scale=total([np.maximum(abs(k), 1) for k in of_value], [part.value_scale for part in known]),
        gradient_scale=total([max(abs(k), 1) for k in of_gradient], [part.gradient_scale for part in known]),
    )


@cache
def _explaining_cells(op_class: str) -> tuple[Cell, Cell]:
    """A prediction is rebuilt from other runs, so it is never bitwise. It is held to what an invariance is."""
    contract = load_contract()
    value, gradient = (contract.resolve(f"{what}_invariance", op_class, "float32") for what in ("forward", "gradient"))
    return value, gradient
