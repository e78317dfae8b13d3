"""Decides whether two live functions are equal: for every length if it can, and else for a few tokens."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from parity_harness.judge.comparison import Comparison
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case
from parity_harness.model.proof import Difference, Proof
from parity_harness.model.request import Names
from parity_harness.search.proof import terms
from parity_harness.search.proof.decider.cases import Decider, TooMuchWork
from parity_harness.search.proof.decider.sums import Sums
from parity_harness.search.proof.differences import Describer
from parity_harness.search.proof.evaluation import all_alike
from parity_harness.search.proof.formulas import Formula, Shape, Undecidable, Variant
from parity_harness.search.proof.goals import (
    Formulas,
    Goal,
    holds_token_by_token,
    thresholds,
    under_each_mask,
    written_out,
)
from parity_harness.search.proof.refuter import Refuted, Refuter
from parity_harness.search.proof.terms import Term
from parity_harness.search.proof.tracing import TracedSide, trace_both
from parity_harness.search.proof.variants import Variants
from parity_harness.trainers.mapping import Pairing

# All limits count work and not time, so that a busy machine gives the same verdict.
MAX_VARIANTS = 2000
_SAMPLED_VARIANTS = 24
_STEPS = 300_000
_STEPS_FOR_A_FORMULA = 20_000
_STEPS_FOR_A_RUN = 40
_SHAPES: dict[int, tuple[Shape, ...]] = {1: ((1,), (2,), (3,)), 2: ((1, 1), (1, 2), (2, 1), (2, 2))}
_TIES_SHOWN = 2
_UNSWEPT = "the formulas differ in {0}. Add --dtype {0}"
_UNCONFIRMED = "the formulas may differ, but no run of the two functions showed that beyond rounding or a waiver"


@dataclass(frozen=True)
class _Open:
    """A variant that is not settled for every length. `traced` says which sides' formulas hold for every length."""

    variant: Variant
    formulas: Formulas
    reason: str
    traced: tuple[bool, bool]


class Prover:
    """`fails` tells whether an outcome would fail the check."""

    def __init__(
        self,
        comparison: Comparison,
        pairing: Pairing,
        sides: Sequence[TracedSide],
        names: Names,
        fails: Callable[[Outcome], bool],
        *,
        gradient_only: bool = False,
    ) -> None:
        self.interface = comparison.interface
        self._pairing = pairing
        self._swept = comparison.rules.dtypes
        self._sides = sides
        self._names = (names.reference, names.candidate)
        self._gradient_only = gradient_only and bool(self.interface.differentiable)
        self._decider = Decider(_STEPS)
        self._sums = Sums(self._decider)
        self._refuter = Refuter(comparison, self._decider, fails)
        # The thresholds on which the gradients may differ, and the formulas of the first that do.
        self._thresholds: set[object] = set()
        self._ties: list[Difference] = []

    def decide(self) -> tuple[Proof, Outcome | None]:
        """Return what could be shown, and the case that fails if there is one."""
        try:
            proof = self._decide()
        except Refuted as refuted:
            return Proof("refuted"), refuted.failure
        except Undecidable as error:
            proof = Proof("undecided", str(error))
        except RecursionError:
            proof = Proof("undecided", "the formulas are too large")
        return replace(proof, ties=tuple(self._ties)), None

    def difference(self, case: Case) -> Difference | None:
        """Return the formula of the difference on a case that fails, if both sides can be traced."""
        variant, shape = Variants(self._pairing).of(case), self.interface.shape(case)
        describer = self._describer()
        is_short = shape in _SHAPES[len(shape)]
        for traced_at in (None, shape) if is_short else (None,) if self.interface.tokens(case) else ():
            with suppress(Undecidable, RecursionError):
                formulas = Formulas(*(side.formula(variant, traced_at) for side in self._sides))
                if found := describer.at(case, formulas):
                    return found
        return None

    def _decide(self) -> Proof:
        _, first = next(trace_both(self._sides, [Variants(self._pairing).fullest]))
        variants = Variants(self._pairing, first.reference.keywords | first.candidate.keywords)
        is_whole = variants.count <= MAX_VARIANTS
        traces = trace_both(self._sides, list(variants) if is_whole else variants.sample(_SAMPLED_VARIANTS))
        settled: dict[Formulas, _Open | None] = {}
        unsettled = []
        for variant, formulas in traces:
            self._decider.spend(_STEPS_FOR_A_RUN * max(formulas.reference.runs, formulas.candidate.runs))
            if formulas not in settled:
                settled[formulas] = self._for_every_length(variant, formulas)
            if item := settled[formulas]:
                unsettled.append(replace(item, variant=variant))
        if not is_whole:
            return Proof(
                "undecided", f"there are {variants.count:,} kinds of call to trace. Fix some options with --set"
            )
        proof = self._for_a_few_tokens(unsettled) if unsettled else Proof("proved")
        if self._thresholds and proof.status != "undecided":
            extent = "for every length" if proof.status == "proved" else f"up to {proof.bound}"
            return Proof("undecided", f"they are equal {extent}, but for the gradient exactly on a threshold")
        return proof

    def _for_every_length(self, variant: Variant, formulas: Formulas) -> _Open | None:
        doubts = self._doubts(formulas, variant, None)
        reason = doubts[0] or doubts[1]
        for goal in formulas.goals(gradient_only=self._gradient_only):
            by_token = goal.by_token(self.interface)
            found = self._unless_undecidable(self._is_equal, by_token, self._sums.goal(by_token.condition))
            if found is not True:
                self._unless_undecidable(self._refuter.attempt, goal, variant, None)
                reason = reason or found or "the two sums could not be matched token by token"
            if goal.is_gradient and (self._thresholds or found is not True):
                self._unless_undecidable(self._refuter.attempt_on_policy, goal, variant, None)
        is_traced = [
            not doubt and _is_known(side)
            for doubt, side in zip(doubts, (formulas.reference, formulas.candidate), strict=True)
        ]
        return _Open(variant, formulas, reason, (is_traced[0], is_traced[1])) if reason else None

    def _for_a_few_tokens(self, unsettled: Sequence[_Open]) -> Proof:
        bound = ""
        for shape in _SHAPES[len(self.interface.axes)]:
            try:
                seen: dict[Formulas, str | None] = {}
                for item in unsettled:
                    formulas = self._at_shape(item, shape)
                    if formulas not in seen:
                        seen[formulas] = self._at_one_shape(item.variant, formulas, shape)
                    if seen[formulas] not in (None, _UNCONFIRMED):
                        raise Undecidable(seen[formulas])
            except TooMuchWork:
                if bound:
                    break
                raise Undecidable(unsettled[0].reason) from None
            if any(seen.values()):
                self._refute_longer(unsettled, shape)
                is_unswept = all(item.variant.dtype not in self._swept for item in unsettled)
                raise Undecidable(_UNSWEPT.format(unsettled[0].variant.dtype) if is_unswept else _UNCONFIRMED)
            bound = _bound(shape) or bound
        return Proof("bounded", unsettled[0].reason, bound)

    def _refute_longer(self, unsettled: Sequence[_Open], shape: Shape) -> None:
        shapes = _SHAPES[len(shape)]
        with suppress(Undecidable):
            for longer in shapes[shapes.index(shape) + 1 : shapes.index(shape) + 2]:
                self._at_one_shape(unsettled[0].variant, self._at_shape(unsettled[0], longer), longer)

    def _at_shape(self, item: _Open, shape: Shape) -> Formulas:
        found = []
        for side, formula, is_traced in zip(
            self._sides, (item.formulas.reference, item.formulas.candidate), item.traced, strict=True
        ):
            found.append(
                written_out(formula, self.interface, shape) if is_traced else side.formula(item.variant, shape)
            )
            self._decider.spend(0 if is_traced else _STEPS_FOR_A_RUN * found[-1].runs)
        return Formulas(*found)

    def _at_one_shape(self, variant: Variant, formulas: Formulas, shape: Shape) -> str | None:
        """Return why the two are not known to be equal, if they are not."""
        doubts = self._doubts(formulas, variant, shape)
        reason = doubts[0] or doubts[1]
        for whole in formulas.goals(gradient_only=self._gradient_only):
            for masks, goal in under_each_mask(whole) if whole.theirs is not whole.ours else ():
                if self._unless_undecidable(holds_token_by_token, goal, self._decider) is True:
                    continue
                found = self._unless_undecidable(self._is_equal, goal, goal.condition)
                if found is not True:
                    self._unless_undecidable(self._refuter.attempt, goal, variant, shape, masks)
                    reason = reason or found or _UNCONFIRMED
                if goal.is_gradient and (self._thresholds or found is not True):
                    self._unless_undecidable(self._refuter.attempt_on_policy, goal, variant, shape, masks)
        return reason

    def _is_equal(self, goal: Goal, condition: Term) -> bool:
        """Tell whether a goal never holds, but for a gradient on a threshold, of which it takes note."""
        for region in self._decider.regions(condition):
            on = thresholds(region, self.interface)
            if not (goal.is_gradient and on):
                return False
            if on not in self._thresholds and not self._ties:
                with suppress(Undecidable):
                    self._ties += itertools.islice(self._describer().ties(goal), _TIES_SHOWN)
            self._thresholds.add(on)
        return True

    def _describer(self) -> Describer:
        return Describer(self.interface, Decider(_STEPS_FOR_A_FORMULA))

    def _doubts(self, formulas: Formulas, variant: Variant, shape: Shape | None) -> list[str | None]:
        """Return, for each side, why its formula may not be the whole truth."""
        found: list[str | None] = [None, None]
        for is_ours, doubt, condition in formulas.doubts():
            if (
                not found[is_ours]
                and self._unless_undecidable(self._decider.is_never, self._sums.goal(condition)) is not True
            ):
                found[is_ours] = _about(self._names[is_ours], doubt)
        for path in (path for path in formulas.reference.paths if path.raises and not found[0]):
            if self._unless_undecidable(self._really_raises, path.condition, variant, shape) is not True:
                found[0] = f"{self._names[0]} raises on symbols where no real run showed that it does"
        return found

    def _really_raises(self, condition: Term, variant: Variant, shape: Shape | None) -> bool:
        """Nothing is claimed where the reference raises, so an error that the tracer caused would hide a difference."""
        if self._decider.is_never(self._sums.goal(condition)):
            return True
        region = next(self._decider.regions(condition if shape else all_alike(condition)), None)
        case = region and self._refuter.case_in(region, variant, shape)
        return bool(case) and self._sides[0].real.observe(case).value is None

    def _unless_undecidable(self, step: Callable[..., object], *args: object) -> object:
        """Return a step's result, or why it has none. The other steps may still find a counterexample."""
        try:
            return step(*args)
        except TooMuchWork:
            raise
        except Undecidable as error:
            return _about("one side", str(error))


def _about(who: str, doubt: str) -> str:
    return who + doubt.removeprefix("it") if doubt.startswith("it ") else doubt


def _is_known(formula: Formula) -> bool:
    known = [term for path in formula.paths for term in (path.condition, *dict(path.parts).values())]
    return all(part.op != "unknown" for part in terms.parts_of(*known))


def _bound(shape: Shape) -> str | None:
    """Return the largest size up to which every shape has been covered, once this one has."""
    tokens = "1 token" if shape[-1] == 1 else f"{shape[-1]} tokens"
    if len(shape) == 1:
        return tokens
    return None if shape == (2, 1) else f"{'1 row' if shape[0] == 1 else '2 rows'} of {tokens}"
