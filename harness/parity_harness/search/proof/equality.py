"""Decides one pair of formulas. Wherever they may differ, the refuter gets its turn."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from parity_harness.model.interface import Interface
from parity_harness.model.proof import Difference
from parity_harness.model.request import Names
from parity_harness.search.proof.decider.cases import Decider, TooMuchWork
from parity_harness.search.proof.decider.polynomials import Polynomial
from parity_harness.search.proof.decider.sums import Sums
from parity_harness.search.proof.differences import Describer
from parity_harness.search.proof.evaluation import all_alike
from parity_harness.search.proof.formulas import Shape, Undecidable, Variant
from parity_harness.search.proof.goals import Formulas, Goal, holds_token_by_token, thresholds, under_each_mask
from parity_harness.search.proof.refuter import Refuter, Setting
from parity_harness.search.proof.terms import Term

_TIES_SHOWN = 2


@dataclass
class Answer:
    """The formulas are equal, thresholds apart, only if this holds nothing.

    `doubts` say why the reference's formula, and the candidate's, may not be the whole truth. `obstacle` is what the
    decider could not get past.
    """

    doubts: list[str | None] = field(default_factory=lambda: [None, None])
    obstacle: str | None = None
    may_differ: bool = False

    @property
    def reason(self) -> str | None:
        """Return why nothing can be said, if that is so."""
        return self.doubts[0] or self.doubts[1] or self.obstacle

    @contextmanager
    def noting_obstacles(self) -> Iterator[None]:
        """Go on after a step that is undecidable, since a later one may still find a counterexample."""
        try:
            yield
        except TooMuchWork:
            raise
        except Undecidable as error:
            self.obstacle = self.obstacle or about("one side", str(error))


class Equality:
    """`thresholds` are those exactly on which the gradients may differ, and `ties` show the first that do."""

    def __init__(self, refuter: Refuter, names: Names, *, gradient_only: bool) -> None:
        self.thresholds: set[frozenset[Polynomial]] = set()
        self.ties: list[Difference] = []
        self._refuter = refuter
        self._interface: Interface = refuter.interface
        self._decider: Decider = refuter.decider
        self._sums = Sums(self._decider)
        self._names = (names.reference, names.candidate)
        self._gradient_only = gradient_only

    def for_every_length(self, variant: Variant, formulas: Formulas) -> Answer:
        setting = Setting(variant)
        answer = self._doubted(formulas, setting)
        for goal in formulas.goals(gradient_only=self._gradient_only):
            by_token = goal.by_token(self._interface)
            self._settle(answer, goal, self._sums.goal(by_token.condition), setting)
        return answer

    def at_one_shape(self, variant: Variant, formulas: Formulas, shape: Shape) -> Answer:
        answer = self._doubted(formulas, Setting(variant, shape))
        for whole in formulas.goals(gradient_only=self._gradient_only):
            for masks, goal in under_each_mask(whole) if whole.theirs is not whole.ours else ():
                with answer.noting_obstacles():
                    if holds_token_by_token(goal, self._decider):
                        continue
                self._settle(answer, goal, goal.condition, Setting(variant, shape, masks))
        return answer

    def _settle(self, answer: Answer, goal: Goal, condition: Term, setting: Setting) -> None:
        """`condition` holds wherever the goal does."""
        is_equal = False
        with answer.noting_obstacles():
            is_equal = self._holds_only_on_thresholds(goal, condition)
        if not is_equal:
            answer.may_differ = True
            with answer.noting_obstacles():
                self._refuter.attempt(goal, setting)
        if goal.is_gradient and (self.thresholds or not is_equal):
            with answer.noting_obstacles():
                self._refuter.attempt_on_policy(goal, setting)

    def _holds_only_on_thresholds(self, goal: Goal, condition: Term) -> bool:
        for region in self._decider.regions(condition):
            found = thresholds(region, self._interface)
            if not (goal.is_gradient and found):
                return False
            if found not in self.thresholds and not self.ties:
                with suppress(Undecidable):
                    self.ties += itertools.islice(Describer(self._interface).ties(goal), _TIES_SHOWN)
            self.thresholds.add(found)
        return True

    def _doubted(self, formulas: Formulas, setting: Setting) -> Answer:
        answer = Answer()
        for is_ours, doubt, condition in formulas.doubts():
            if not answer.doubts[is_ours] and not self._is_impossible(condition):
                answer.doubts[is_ours] = about(self._names[is_ours], doubt)
        for path in formulas.reference.paths:
            if path.raises and not answer.doubts[0] and not self._really_raises(path.condition, setting):
                answer.doubts[0] = f"{self._names[0]} raises on symbols, where no real run showed that it does"
        return answer

    def _is_impossible(self, condition: Term) -> bool:
        with Answer().noting_obstacles():
            return self._decider.is_never(self._sums.goal(condition))
        return False

    def _really_raises(self, condition: Term, setting: Setting) -> bool:
        """Nothing is claimed where the reference raises, so an error that the tracer caused would hide a difference."""
        if self._is_impossible(condition):
            return True
        with Answer().noting_obstacles():
            return self._refuter.reference_raises(condition if setting.shape else all_alike(condition), setting)
        return False


def about(who: str, doubt: str) -> str:
    """The tracer calls every function "it"."""
    return who + doubt.removeprefix("it") if doubt.startswith("it ") else doubt
