"""Two sides, and the rules that they are held to. A case that holds costs one run of each."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from parity_harness.contract.model import GapLimits
from parity_harness.judge import excuses
from parity_harness.judge.allowance import Judgment, bounds, judge
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case, Observation
from parity_harness.model.interface import Interface
from parity_harness.model.request import Waiver
from parity_harness.model.rules import Rules
from parity_harness.problems.base import Problem
from parity_harness.relations.base import Invariance
from parity_harness.sides.base import Side
from parity_harness.sides.forked import ForkedSide

# How many times tokens may be taken out of a case, which is then run again.
MAX_RERUNS = 3
# Past this share of the cheap allowance the full one is worked out, so that the largest share reported is a true one.
_NEAR_THE_LIMIT = 0.3


@dataclass(frozen=True)
class Comparison:
    """`reference_takes` is the reference's own interface, which may have options that the cases leave alone."""

    problem: Problem
    rules: Rules
    limits: GapLimits
    reference: Side
    candidate: ForkedSide
    reference_takes: Interface
    waivers: tuple[Waiver, ...] = ()
    # Whether every float64 case is held only to the rounding of float32.
    as_float32: bool = False
    # Answers that are dear to get, by the question and by the path that a case takes through the code.
    known: dict[tuple[Any, ...], Any] = field(default_factory=dict, repr=False)

    @property
    def interface(self) -> Interface:
        return self.problem.interface

    def evaluate(self, case: Case, invariance: Invariance | None = None, reruns: int = MAX_RERUNS) -> Outcome:
        """Run both sides on one case, and decide it."""
        calls = [(case, None), (case, invariance)] if invariance else [(case, None)]
        collect = self.candidate.start_observing(calls)
        expectation = self.reference.expect(case)
        observed = collect()
        plain = observed[0] if invariance else None
        return self.decide(self.judged(Outcome(case, invariance, observed[-1], expectation, plain)), reruns)

    def judged(self, outcome: Outcome) -> Outcome:
        """Judge what is at hand. A failure stands only once `decide` has confirmed it."""
        case = outcome.case
        if self.as_float32 and case.dtype == "float64":
            outcome = replace(outcome, as_float32=True)
        in_own_dtype = not outcome.invariance and (case.probe or self.rules.is_bitwise(case.dtype))
        precise = outcome.expectation.observation
        reference = self.reference.observe(case) if in_own_dtype else precise
        if reference.trouble or precise.trouble:
            return excuses.reference_failed(outcome, reference if reference.trouble else precise)
        if outcome.plain is not None and outcome.plain.trouble:
            return replace(outcome, gap="unsupported_call")  # the plain call has failed already, as one of accuracy
        return replace(outcome, judgment=self.judgment(outcome, outcome.observed, outcome.plain or reference))

    def decide(self, outcome: Outcome, reruns: int = MAX_RERUNS) -> Outcome:
        """Offer a failure each excuse in turn, until one clears it or sets it aside."""
        if self.is_near_the_limit(outcome):
            return self._measured(outcome, reruns)
        for excuse in excuses.EXCUSES:
            if outcome.status != "fail":
                break
            case = outcome.case
            outcome = excuse(self, outcome, reruns)
            if outcome.case is not case:  # part of it was run again, and has been decided in full
                return outcome
        return self._measured(outcome, reruns) if self.is_near_the_limit(outcome) else outcome

    def with_known_precision(self, outcome: Outcome) -> Outcome:
        """Judge a float64 case as float32 if another on its path was found to need that."""
        is_narrow = outcome.dtype == "float64" and self.known.get(("float32", *self.path_of(outcome.case)))
        return self.judged(replace(outcome, as_float32=True)) if is_narrow else outcome

    def judgment(self, outcome: Outcome, observed: Observation, own: Observation) -> Judgment:
        """`own` is the plain call for an invariance, and the reference in the case's dtype for a bitwise cell."""
        cells = self.rules.pair(outcome.dtype, outcome.relation)
        precise = outcome.expectation.observation
        assert precise.value is not None
        for_value, for_gradients = (own if outcome.invariance or cell.mode == "bitwise" else precise for cell in cells)
        has_gradient = outcome.invariance is None or outcome.invariance.has_gradient
        limits = bounds(cells, outcome.dtype, outcome.expectation, (for_value, for_gradients if has_gradient else None))
        return judge(observed, limits, self.problem.ignored(outcome.case, precise.value))

    def path_of(self, case: Case) -> tuple[Any, ...]:
        """Return what most often chooses a function's path: its choices and switches, and which inputs it has."""
        values = self.interface.values(case)
        switches = [values.get(option.name) for option in self.interface.options if option.kind in ("choice", "bool")]
        return (*switches, *sorted(case.arrays))

    def is_near_the_limit(self, outcome: Outcome) -> bool:
        return outcome.status == "match" and outcome.judgment.share > _NEAR_THE_LIMIT and not outcome.invariance

    def _measured(self, match: Outcome, reruns: int) -> Outcome:
        """Return a match with its true share. A token that went the other way at a threshold may just fit."""
        for excuse in (excuses.full_allowance, excuses.float32_arithmetic, excuses.near_a_threshold):
            if self.is_near_the_limit(match):
                closer = excuse(self, match, reruns)
                match = match if closer.status == "set_aside" else closer
        return match
