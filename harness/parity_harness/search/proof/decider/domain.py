"""Where a term is defined."""

from __future__ import annotations

from functools import cache

from parity_harness.search.proof import terms
from parity_harness.search.proof.operators import at_least, equal, greater, less, unequal
from parity_harness.search.proof.terms import ONE, ZERO, Term, every, some, where


@cache
def defined(term: Term) -> Term:
    """Return a condition which, if it holds at every token, keeps the term from dividing by zero or the like."""
    if term.is_total:
        return ONE
    if term.op == "unknown":
        return term
    inner = [defined(arg) for arg in term.args]
    if term.op == "if" and not _guards_a_sum(term):
        return every([inner[0], where(term.args[0], inner[1], inner[2])])
    own = {"div": unequal, "log": greater, "sqrt": at_least}.get(term.op)
    return every([*inner, own(term.args[-1], ZERO) if own else ONE])


def _guards_a_sum(choice: Term) -> bool:
    """A condition on this token says nothing of the other tokens of a sum."""
    condition, *branches = choice.args
    sums = (part for part in terms.parts_of(*branches) if part.op == "sum" and not part.is_total)
    return any(part.detail in condition.axes for part in sums)


@cache
def not_finite(term: Term) -> Term:
    """Return a condition under which floating point surely gives NaN or infinity. `exp(-1 / 0)` is neither."""
    if term.is_total or term.op in ("unknown", "exp", "sign", "call"):
        return ZERO
    first, last = term.args[0], term.args[-1]
    if term.op == "if":
        is_sure = first.is_total and not _guards_a_sum(term)
        return where(first, not_finite(term.args[1]), not_finite(last)) if is_sure else ZERO
    if term.op in ("add", "mul", "sum"):
        return some(map(not_finite, term.args))
    own = {"div": equal, "log": lambda x, zero: ~greater(x, zero), "sqrt": less}[term.op]
    return some([not_finite(first), own(last, ZERO) if last.is_total else ZERO])  # type: ignore[operator]
