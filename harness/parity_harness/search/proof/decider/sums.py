"""Turns a question about sums of any length into one about a single token.

Two sums are equal if their terms are equal at every token. What scales a sum, such as one over a count, is taken
inside it. The sums that remain are unknowns, and two with equal terms are the same unknown.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from parity_harness.search.proof import terms
from parity_harness.search.proof.decider.cases import Decider, TooMuchWork
from parity_harness.search.proof.formulas import Undecidable
from parity_harness.search.proof.operators import at_least, unequal
from parity_harness.search.proof.terms import Term


def share(whole: Term, axes: Sequence[str]) -> Term:
    """Return one token's share of a number: a term whose sum along the axes is that number."""
    for axis in axes:
        whole = _share(whole, axis)
    return whole


@cache
def _share(whole: Term, axis: str) -> Term:
    if not _holds_a_sum(whole, axis):
        return whole / terms.length(axis) if whole is not terms.ZERO else whole
    first, last = whole.args[0], whole.args[-1]
    if whole.op == "sum":
        return first if whole.detail == axis else terms.total(whole.detail, _share(first, axis))
    if whole.op == "add":
        return _share(first, axis) + _share(last, axis)
    if whole.op == "if":
        return terms.where(first, _share(whole.args[1], axis), _share(last, axis))
    if whole.op == "mul" and (not _holds_a_sum(first, axis) or (first.is_count and _holds_a_sum(last, axis))):
        return first * _share(last, axis)
    return terms.rebuilt(whole, (_share(first, axis), last))


@cache
def _holds_a_sum(whole: Term, axis: str) -> bool:
    """Tell whether a term is linear in a sum along an axis."""
    if whole.op == "sum" and whole.detail == axis:
        return True
    linear = {"add": whole.args, "mul": whole.args, "sum": whole.args, "div": whole.args[:1], "if": whole.args[1:]}
    return any(_holds_a_sum(arg, axis) for arg in linear.get(whole.op, ()))


class Sums:
    def __init__(self, decider: Decider) -> None:
        self._decider = decider
        self._equal: dict[tuple[Term, Term], bool] = {}

    def related(self, *wholes: Term) -> list[Term]:
        """Return the terms with equal sums written alike."""
        known: list[Term] = []

        def first_equal(part: Term) -> Term:
            if part.op != "sum" or part in known:
                return part
            found = next((other for other in known if self._are_equal(part, other)), None)
            known.extend([] if found else [part])
            return found or part

        return [terms.rewritten(whole, first_equal) for whole in wholes]

    def goal(self, condition: Term) -> Term:
        """Return a condition with what is known of its sums: a count is no less than this token's part in it."""
        return _with_facts(*self.related(condition))

    def _are_equal(self, first: Term, second: Term) -> bool:
        if (first.detail, first.axes) != (second.detail, second.axes):
            return False
        if (first, second) not in self._equal:
            try:
                self._equal[first, second] = self._decider.is_never(_with_facts(unequal(first.args[0], second.args[0])))
            except TooMuchWork:
                raise
            except Undecidable:
                self._equal[first, second] = False
        return self._equal[first, second]


def _with_facts(condition: Term) -> Term:
    counts = [part for part in terms.parts_of(condition) if part.op == "sum" and part.is_count and part.is_total]
    return terms.every([condition, *(at_least(count, count.args[0]) for count in counts)])
