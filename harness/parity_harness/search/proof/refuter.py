"""Looks for an input on which two formulas differ, and runs both real functions on it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from parity_harness.judge.comparison import Comparison
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case
from parity_harness.model.interface import Interface
from parity_harness.search.proof import terms
from parity_harness.search.proof.decider.cases import Decider, Region
from parity_harness.search.proof.decider.witness import witness
from parity_harness.search.proof.evaluation import all_alike, at_shape, substituted
from parity_harness.search.proof.examples import case_from, usual_values
from parity_harness.search.proof.formulas import TOTALS, Shape, Variant, input_variable, option_variable
from parity_harness.search.proof.goals import Goal, thresholds
from parity_harness.search.proof.operators import at_least, at_most, equal
from parity_harness.search.proof.terms import ONE, Term, Variable, every

# How many regions of one goal are tried, and what each try counts as among the decider's steps.
_TRIES = 12
_TRY_STEPS = 300


class Refuted(Exception):
    def __init__(self, failure: Outcome) -> None:
        self.failure = failure


@dataclass(frozen=True)
class Setting:
    """The calls among which to look. With no shape, they are batches of any size whose tokens are all alike."""

    variant: Variant
    shape: Shape | None = None
    masks: Mapping[Term, Term] = field(default_factory=dict)


@dataclass(frozen=True)
class Refuter:
    """`fails` tells whether an outcome would fail the check."""

    comparison: Comparison
    decider: Decider
    fails: Callable[[Outcome], bool]
    _tried: set[tuple[Term, str]] = field(default_factory=set)
    _witnesses: dict[object, dict[Variable, float] | None] = field(default_factory=dict)

    @property
    def interface(self) -> Interface:
        return self.comparison.interface

    def attempt(self, goal: Goal, setting: Setting) -> None:
        """Raise `Refuted` if a real run shows the difference."""
        for region in self._regions(self._counting(goal.condition, setting), setting):
            if not (goal.is_gradient and thresholds(region, self.interface)):
                self._run(self._case_in(region, setting))

    def attempt_on_policy(self, goal: Goal, setting: Setting) -> None:
        """A threshold on which the on-policy point lies is met in every step, so it is no excuse."""
        if self.interface.ratio is None:
            return
        new, old = (item.name for item in self.interface.ratio)
        if not setting.variant.absent.isdisjoint((new, old)):
            return
        condition = self._counting(goal.condition, setting)
        moving = [variable for variable in terms.variables_of(condition) if variable.name == new]
        still = {terms.variable(variable): terms.variable(replace(variable, name=old)) for variable in moving}
        for region in self._regions(substituted(condition, still), setting):
            if case := self._case_in(region, setting):
                self._run(case.with_array(new, case.arrays[old].copy()))

    def reference_raises(self, condition: Term, setting: Setting) -> bool:
        """Tell whether the real reference raises on an input at which a condition holds."""
        region = next(self.decider.regions(condition), None)
        case = self._case_in(region, setting) if region else None
        return case is not None and self.comparison.reference.observe(case).value is None

    def _case_in(self, region: Region, setting: Setting) -> Case | None:
        key = frozenset(region.conditions.items())
        if key not in self._witnesses:
            self.decider.spend(_TRY_STEPS)
            self._witnesses[key] = witness(region.conditions, usual_values(setting.variant, self.interface))
        if (found := self._witnesses[key]) is None:
            return None
        masks = {mask.detail: float(value.detail) for mask, value in setting.masks.items()}
        return case_from(found | masks, setting.variant, self.interface, setting.shape)

    def _regions(self, condition: Term, setting: Setting) -> Iterator[Region]:
        """What float64 did not confirm, no other dtype will."""
        key = condition, setting.variant.dtype
        if self._tried.isdisjoint([key, (condition, "float64")]):
            self._tried.add(key)
            yield from itertools.islice(self.decider.regions(condition), _TRIES)

    def _run(self, case: Case | None) -> None:
        is_covered = case is not None and case.dtype in self.comparison.rules.dtypes
        if case and is_covered and self.fails(outcome := self.comparison.evaluate(case)):
            raise Refuted(outcome)

    def _counting(self, condition: Term, setting: Setting) -> Term:
        """Add what makes an example count: no token is waived, and the step is no smaller than this batch."""
        interface, variant, shape = self.interface, setting.variant, setting.shape
        demands = [~self._waived(variant)]
        if variant.has_totals:
            rows = terms.length("row") if "row" in interface.axes else ONE
            least = {"tokens": rows * terms.length("token"), "sequences": rows}
            demands += [at_least(terms.variable(TOTALS[name]), count) for name, count in least.items()]
        if shape is None:
            return all_alike(every([condition, *demands]))
        sizes = dict(zip(interface.axes, shape, strict=True))
        places = [{"row": row, "token": token} for row in range(sizes.get("row", 1)) for token in range(shape[-1])]
        return every(
            [condition, *(substituted(at_shape(every(demands), sizes, place), setting.masks) for place in places)]
        )

    def _waived(self, variant: Variant) -> Term:
        """Return where a token is waived, so far as its quantities are variables. The real run heeds every waiver."""
        interface = self.interface
        quantities = {item.name: terms.variable(input_variable(item)) for item in interface.fields if item.is_float}
        if interface.ratio:
            quantities["log_ratio"] = quantities[interface.ratio[0].name] - quantities[interface.ratio[1].name]
        quantities = {name: term for name, term in quantities.items() if name not in variant.absent}
        symbols = [option for option in interface.options if option.name in variant.symbols]
        quantities |= {option.name: terms.variable(option_variable(option)) for option in symbols}
        ranges = []
        for waiver in self.comparison.waivers:
            if quantity := quantities.get(waiver.quantity):
                ends = ((at_least, waiver.low), (at_most, waiver.high))
                inside = every(test(quantity, terms.as_term(end)) for test, end in ends if math.isfinite(end))
                ranges += [equal(quantity, terms.as_term(value)) for value in waiver.values] or [inside]
        return terms.some(ranges)
