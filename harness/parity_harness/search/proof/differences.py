"""Finds the formula of a difference: where it holds, and what each side gives there."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from parity_harness.model.case import Array, Case
from parity_harness.model.interface import Interface
from parity_harness.model.proof import Difference
from parity_harness.search.proof import terms
from parity_harness.search.proof.decider.cases import Decider, Region, region_around
from parity_harness.search.proof.decider.polynomials import Polynomial
from parity_harness.search.proof.decider.sums import Sums
from parity_harness.search.proof.decider.witness import witness
from parity_harness.search.proof.evaluation import all_alike, evaluator
from parity_harness.search.proof.examples import values_of
from parity_harness.search.proof.formulas import INCOMING
from parity_harness.search.proof.goals import Formulas, Goal, thresholds
from parity_harness.search.proof.operators import unequal
from parity_harness.search.proof.printer import Printer
from parity_harness.search.proof.terms import Term

# Below this share of their size, two numbers may differ by the rounding of float64 alone.
_ROUNDING = 1e-12
_LONGEST = 400
_STEPS = 20_000


@dataclass(frozen=True)
class Describer:
    interface: Interface
    decider: Decider = field(default_factory=lambda: Decider(_STEPS))

    def at(self, case: Case, formulas: Formulas) -> Difference | None:
        """Return how the formulas differ on a case, if they do."""
        values = values_of(case, self.interface)
        evaluate = evaluator(values)
        for whole in formulas.goals():
            if whole.part is None or whole.part.kind not in ("value", "gradient") or not evaluate(whole.domain).all():
                continue
            if not _gaps(evaluate(whole.theirs), evaluate(whole.ours)).any():
                continue
            goal = self._simplest(whole, case)
            if self.interface.tokens(case) == 1:
                evaluate = evaluator({name: np.ravel(value)[0] for name, value in values.items()})
            return self._within(_where_it_differs_most(goal, evaluate), goal)
        return None

    def ties(self, goal: Goal) -> Iterator[Difference]:
        """Yield how the gradient of a single token differs on each threshold."""
        goal = self._for_one_token(goal).changed({terms.variable(INCOMING): terms.ONE})
        seen = set()
        for region in self.decider.regions(goal.condition):
            if (on := thresholds(region, self.interface)) and on not in seen and witness(region.conditions, {}):
                seen.add(on)
                yield from filter(None, [self._within(region, goal)])

    def _within(self, region: Region, goal: Goal) -> Difference | None:
        """Return the difference in a region, with no condition that it does not need."""
        assert goal.part is not None
        theirs, ours = region.form(goal.theirs), region.form(goal.ours)
        if theirs is ours:
            return None
        kept = thresholds(region, self.interface)
        other = terms.every(
            [goal.domain, terms.some([unequal(goal.theirs, theirs.term), unequal(goal.ours, ours.term)])]
        )
        conditions = dict(region.conditions)
        for whole in reversed([*region.conditions]):
            rest = {key: signs for key, signs in conditions.items() if key is not whole}
            if whole in kept:
                continue
            regions = self.decider.regions(other, rest)
            elsewhere = (Region({k: v for k, v in found.conditions.items() if rest.get(k) != v}) for found in regions)
            if all(thresholds(found, self.interface) for found in elsewhere):
                conditions = rest
        printer = Printer(self.interface)
        texts = printer.conditions(conditions), printer.formula(theirs), printer.formula(ours)
        return Difference(goal.part.kind, *texts) if sum(map(len, texts)) <= _LONGEST else None

    def _for_one_token(self, goal: Goal) -> Goal:
        alike = Goal(goal.part, *(_unindexed(all_alike(term)) for term in (goal.theirs, goal.ours, goal.domain)))
        return alike.changed({terms.length(axis): terms.ONE for axis in self.interface.axes})

    def _simplest(self, goal: Goal, case: Case) -> Goal:
        """Return the goal for one token, without a factor of 1 on the backward pass."""
        changes = {terms.variable(INCOMING): terms.ONE} if case.scale == 1 else {}
        if self.interface.tokens(case) == 1:
            return self._for_one_token(goal).changed(changes)
        if any(variable.index for variable in terms.variables_of(goal.condition)):
            return goal.changed(changes)
        goal = goal.by_token(self.interface).changed(changes)
        return Goal(goal.part, *Sums(self.decider).related(goal.theirs, goal.ours, goal.domain))


def _where_it_differs_most(goal: Goal, evaluate: Callable[[Term], Array]) -> Region:
    gaps = _gaps(evaluate(goal.theirs), evaluate(goal.ours))
    row, token = np.unravel_index(gaps.argmax(), gaps.shape)

    def sign_at(whole: Polynomial) -> float:
        numbers = evaluate(whole.term)
        return float(np.sign(numbers[min(row, len(numbers) - 1), min(token, numbers.shape[1] - 1)]))

    return region_around(sign_at, goal.theirs, goal.ours)


def _unindexed(term: Term) -> Term:
    return terms.rewritten(
        term, lambda part: terms.variable(replace(part.detail, index=())) if part.op == "variable" else part
    )


def _gaps(theirs: Array, ours: Array) -> Array:
    gaps = np.nan_to_num(np.abs(theirs - ours))
    return gaps * (gaps > _ROUNDING * np.maximum(np.abs(theirs), np.abs(ours)))
