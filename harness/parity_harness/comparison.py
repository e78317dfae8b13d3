"""Decides one case: does the candidate hold, and if it seems not to, is that really its fault?

A case that holds costs one run of each side. Only a mismatch pays for the closer look.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from parity_harness.case import Array, Case, Expectation, Observation
from parity_harness.judge import Bounds, Judgment, bounds, judge
from parity_harness.reference.live import LiveReference
from parity_harness.reference.recorded import RecordedReference
from parity_harness.request import Waiver
from parity_harness.rules import Rules
from parity_harness.sides.candidate import Candidate
from parity_harness.targets.base import Target
from parity_harness.waivers import waived

# Past this share of the cheap allowance the full one is worked out, so that the largest share reported is a true one.
_REFINE_ABOVE = 0.3
# Where upstream itself needs more than this, the allowance has missed a source of rounding, and cannot be relied on.
_UPSTREAM_SHARE = 0.5
SETTLING_ROUNDS = 3

# hazard: upstream gives no finite answer. unclear: upstream's own rounding decides the case, so nothing can be said.
Status = Literal["match", "fail", "hazard", "unclear", "waived"]


@dataclass(frozen=True, eq=False)
class Outcome:
    """`check` is "" for accuracy, or the name of an invariance; `canonical` is then the plain call's observation.

    `case` is the one that was judged in the end, after `set_aside` of its tokens were overwritten.
    """

    case: Case
    check: str
    status: Status
    observed: Observation
    expectation: Expectation
    judgment: Judgment = field(default_factory=lambda: Judgment(None))
    canonical: Observation | None = None
    hazard: str = ""
    as_float32: bool = False
    set_aside: int = 0
    waivers: tuple[Waiver, ...] = ()


@dataclass(frozen=True)
class Comparison:
    target: Target
    rules: Rules
    reference: LiveReference | RecordedReference
    candidate: Candidate
    waivers: tuple[Waiver, ...] = ()
    # By invariance, the parts that upstream itself does not keep. Filled in when the candidate first breaks one.
    upstream_breaks: dict[str, set[str]] = field(default_factory=dict)

    @property
    def live(self) -> LiveReference | None:
        return self.reference if isinstance(self.reference, LiveReference) else None

    def evaluate(self, case: Case, check: str = "", rounds: int = SETTLING_ROUNDS) -> Outcome:
        """Run both sides on one case, and decide it."""
        collect = self.candidate.start_observing([(case, ""), (case, check)] if check else [(case, "")])
        expectation, seen = self.reference.expect(case), collect()
        return self.examine(self.glance(case, check, seen[-1], expectation, seen[0] if check else None), rounds)

    def glance(
        self,
        case: Case,
        check: str,
        observed: Observation,
        expectation: Expectation,
        canonical: Observation | None = None,
        as_float32: bool = False,
    ) -> Outcome:
        """Judge what is at hand. A failure stands only once `examine` has confirmed it."""
        outcome = Outcome(case, check, "match", observed, expectation, canonical=canonical, as_float32=as_float32)
        own_dtype = not check and (case.probe or self.rules.is_bitwise(case.dtype))
        native = self.reference.native(case) if own_dtype else expectation.observation
        if hazard := native.trouble or expectation.observation.trouble:
            return replace(outcome, status="hazard", hazard=hazard)
        if canonical is not None and canonical.trouble:
            return replace(outcome, status="unclear")  # the plain call is already a failure of accuracy
        judgment = self.judge(outcome, observed, canonical or native)
        return replace(outcome, status="fail" if judgment.kind else "match", judgment=judgment)

    def examine(self, outcome: Outcome, rounds: int = SETTLING_ROUNDS) -> Outcome:
        """Clear the candidate of whatever rounding, upstream's own behaviour or a waiver accounts for."""
        if outcome.status not in ("match", "fail") or (outcome.status == "match" and not self._is_close(outcome)):
            return outcome
        case = outcome.case
        if outcome.status == "match" or outcome.judgment.is_numeric:
            outcome = self._again(outcome, expectation=self.reference.refine(case, outcome.expectation))
        if (outcome.judgment.is_numeric or self._is_close(outcome)) and self._casts_down(outcome):
            outcome = self.as_float32(outcome)
        dtype = "float32" if outcome.as_float32 else case.dtype
        if (
            outcome.status != "fail"
        ):  # a token that went the other way may just fit the allowance, and inflate its share
            return (self._settle(outcome, dtype, rounds) if self._is_close(outcome) else None) or outcome

        native = self.live.native(replace(case, dtype=dtype)) if self.live else self.reference.native(case)
        if native.trouble:
            return replace(outcome, status="hazard", hazard=native.trouble)
        if outcome.judgment.kind == "edits" and set(outcome.observed.edited) <= set(native.edited):
            return self.examine(self._again(outcome, observed=replace(outcome.observed, edited=())), rounds)
        if cleared := self._waive(outcome) or self._settle(outcome, dtype, rounds):
            return cleared
        return outcome if self._upstream_holds(outcome, native, dtype) else replace(outcome, status="unclear")

    def as_float32(self, outcome: Outcome) -> Outcome:
        """Judge a float64 case as float32, which is right only once a side is known to cast down."""
        return self._again(outcome, as_float32=True)

    def excuses_metrics(self, case: Case) -> bool:
        """Tell whether a waiver, or a token near a threshold, may account for a metric that differs."""
        if any(waived(waiver, self.target.interface, case).any() for waiver in self.waivers):
            return True
        return self.live is not None and bool(self.live.edges(case, self.rules.edge_eps, "float32").any())

    def bounds(self, outcome: Outcome, own: Observation) -> Bounds:
        """`own` is the plain call for an invariance, and upstream in the case's dtype for a bitwise cell."""
        dtype = "float32" if outcome.as_float32 else outcome.case.dtype
        cells = self.rules.pair(dtype, outcome.check)
        precise = outcome.expectation.observation
        value, gradient = (own if outcome.check or cell.mode == "bitwise" else precise for cell in cells)
        return bounds(cells, dtype, outcome.expectation, (value, gradient))

    def judge(self, outcome: Outcome, observed: Observation, own: Observation) -> Judgment:
        precise = outcome.expectation.observation.value
        assert precise is not None
        return judge(observed, self.bounds(outcome, own), self.target.ignored(outcome.case, precise))

    def _again(self, outcome: Outcome, **changes: object) -> Outcome:
        new = replace(outcome, **changes)  # type: ignore[arg-type]
        return self.glance(new.case, new.check, new.observed, new.expectation, new.canonical, new.as_float32)

    def _is_close(self, outcome: Outcome) -> bool:
        return outcome.status == "match" and outcome.judgment.share > _REFINE_ABOVE and not outcome.check

    def _casts_down(self, outcome: Outcome) -> bool:
        """float64 is judged as float32 only where one side was seen to do float32 arithmetic."""
        case = outcome.case
        if case.dtype != "float64" or outcome.as_float32 or self.rules.is_bitwise(case.dtype, outcome.check):
            return False
        return outcome.observed.dtype == "float32" or self.reference.narrows(case) or self.candidate.trace(case).narrows

    def _upstream_holds(self, outcome: Outcome, native: Observation, dtype: str) -> bool:
        """Tell whether upstream itself passes the check that the candidate failed."""
        if not outcome.check:
            conditioned = all(cell.mode == "conditioned" for cell in self.rules.pair(dtype))
            own = self.judge(outcome, replace(native, edited=()), native).share
            return not outcome.judgment.is_numeric or own <= (_UPSTREAM_SHARE if conditioned else 1.0)
        if self.live is None:  # a recording's sweep holds only the invariances that upstream kept
            return True
        if outcome.check not in self.upstream_breaks:
            # One case may keep an invariance by luck, as when a change is lost in a much larger sum.
            others = self.target.seeded_cases(0, self.rules.dtypes)
            self.upstream_breaks[outcome.check] = {
                part for case in others for part in self._broken(case, outcome.check)
            }
        broken = self.upstream_breaks[outcome.check] | self._broken(replace(outcome.case, dtype=dtype), outcome.check)
        return bool(outcome.judgment.parts - broken)

    def _broken(self, case: Case, invariance: str) -> frozenset[str]:
        """Return which of its value and its gradient upstream itself changes under an invariance."""
        assert self.live is not None
        plain, expectation = self.live.native(case), self.live.expect(case)
        if plain.trouble or expectation.observation.trouble:
            return frozenset()
        transformed = replace(self.live.native(case, invariance), edited=())
        outcome = Outcome(case, invariance, "match", transformed, expectation)
        if self.judge(outcome, transformed, plain).kind is None:
            return frozenset()
        return self.judge(replace(outcome, expectation=self.live.refine(case, expectation)), transformed, plain).parts

    def _settle(self, outcome: Outcome, dtype: str, rounds: int) -> Outcome | None:
        """Set aside the tokens that are within rounding of one of upstream's thresholds, and judge the rest."""
        by_rounding = outcome.judgment.is_numeric or outcome.status == "match"
        if not self.live or not by_rounding or self.rules.is_bitwise(dtype, outcome.check):
            return None
        near = self.live.edges(outcome.case, self.rules.edge_eps, dtype)
        if not near.any():
            return None
        # If a second call would simply not fail, the blame would fall on the threshold. That is state, not rounding.
        if not outcome.check and not outcome.observed.trouble:
            again = self.candidate.observe(outcome.case)
            repeat = self.examine(self.glance(outcome.case, "repeat", again, outcome.expectation, outcome.observed), 0)
            if repeat.status == "fail":
                return repeat
        return self._without(outcome, near, rounds, "unclear", set_aside=int(near.sum()))

    def _waive(self, outcome: Outcome) -> Outcome | None:
        ranges = {waiver: waived(waiver, self.target.interface, outcome.case) for waiver in self.waivers}
        used = tuple(waiver for waiver, inside in ranges.items() if inside.any())
        if not used or outcome.judgment.kind in ("edits", "shape"):
            return None
        inside = np.any(list(ranges.values()), axis=0)
        wrong = outcome.judgment.gradient_wrong
        if wrong is not None and wrong.shape == inside.shape:  # credit only the waivers that cover a difference
            used = tuple(waiver for waiver in used if (ranges[waiver] & wrong).any())
        if self.live:
            rest = self._without(outcome, inside, SETTLING_ROUNDS, "waived")
            return replace(rest, waivers=(*used, *rest.waivers)) if rest.status != "fail" else rest
        if wrong is not None and wrong.shape == inside.shape and (wrong & ~inside).any():
            return None
        return replace(outcome, status="waived", waivers=used)  # a recording cannot give the value of the rest

    def _without(self, outcome: Outcome, tokens: Array, rounds: int, otherwise: Status, set_aside: int = 0) -> Outcome:
        rest = self.target.interface.without_tokens(outcome.case, tokens) if rounds else None
        if rest is None:
            return replace(outcome, status=otherwise, set_aside=set_aside)
        result = self.evaluate(rest, outcome.check, rounds - 1)
        return replace(result, set_aside=result.set_aside + set_aside)
