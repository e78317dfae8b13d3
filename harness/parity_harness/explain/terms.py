"""Causes of the form: one term, or the whole result, carries a wrong factor.

Upstream's terms are found from outside: an option in which it is linear scales one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from parity_harness.case import Array, Case, Expectation
from parity_harness.comparison import Outcome
from parity_harness.explain.evidence import Evidence, Prediction, combine
from parity_harness.explain.substitutions import option_values
from parity_harness.interface import Interface, with_options
from parity_harness.result import Cause

_KL_TERM = "the KL term"
# Finding the terms takes only a few cases. A cause that is built on them is still tested on all.
_TRIED = 6


@dataclass(frozen=True)
class Term:
    """`rest` predicts upstream without the term. It is None for a whole output, which `select` picks out."""

    name: str
    rest: Prediction | None = None
    select: Array | float = 1.0
    option: str = ""


def wrong_factor(evidence: Evidence) -> Cause | None:
    for term in _terms(evidence):

        def scaled(value: float, gradient: float, case: Case, term: Term = term) -> Expectation:
            whole = (1 + (value - 1) * np.asarray(term.select), gradient, evidence.upstream(case))
            return (
                combine(whole, (np.asarray(1 - value), 1 - gradient, term.rest(case))) if term.rest else combine(whole)
            )

        for value, gradient in ((1.0, 0.0), (-1.0, -1.0), (0.0, 0.0), _fit(evidence, term)):
            if evidence.predicts(lambda case: scaled(value, gradient, case)):  # noqa: B023
                return _name_factors(term.name, value, gradient)
        for text, factor in _normalisers(evidence.interface):
            if evidence.predicts(lambda case: scaled(factor(case), factor(case), case)):  # noqa: B023
                return Cause("normaliser", f"a different normaliser: {term.name} is {text}")
    return None


def varying_factor(evidence: Evidence) -> Cause | None:
    """Test for one factor on all of a case's tokens, which differs from case to case."""
    observed = {outcome.case: outcome.observed for outcome in (*evidence.failing, *evidence.matches)}
    outputs = evidence.comparison.target.outputs

    def rescaled(case: Case) -> Expectation:
        known = evidence.upstream(case)
        ours, theirs = (side.value if outputs else side.gradient for side in (observed[case], known.observation))
        if ours is None or theirs is None or not theirs.size:
            return known
        if not outputs:
            factor = _ratio(ours, theirs)
            return combine((np.asarray(factor), factor, known))
        return combine((np.reshape([_ratio(*pair) for pair in zip(ours, theirs, strict=True)], (-1, 1, 1)), 1.0, known))

    def shows_it(outcome: Outcome) -> bool:
        """With one token, or with equal ones, any difference at all looks like a factor."""
        wrong = outcome.judgment.value_wrong if outputs else outcome.judgment.gradient_wrong
        ours = outcome.observed.value if outputs else outcome.observed.gradient
        return wrong is not None and ours is not None and len(np.unique(np.abs(ours[wrong]))) > 2

    if sum(map(shows_it, evidence.failing)) < 2 or not evidence.predicts(rescaled):
        return None
    return Cause("normaliser", "a different normaliser: each case is off by one factor, which varies between cases")


def _ratio(ours: Array, theirs: Array) -> float:
    at = np.abs(theirs).argmax()
    ratio = float(ours.flat[at] / theirs.flat[at])
    return ratio if 1e-7 < ratio < 1e7 else 1.0


def lies_in_term(evidence: Evidence) -> Cause | None:
    """Test whether the sides agree without the KL term. To blame the policy term, nearly all the loss, says nothing."""
    terms = [term for term in _terms(evidence) if term.option]
    guilty = [
        term
        for term in terms
        if all(evidence.passes_precisely(with_options(o.case, {term.option: 0.0})) for o in evidence.failing)
    ]
    if len(guilty) != 1 or len(terms) < 2 or not guilty[0].name.startswith(_KL_TERM):
        return None
    return Cause("term", f"{guilty[0].name} differs: with {guilty[0].option} = 0 the two sides agree")


def _terms(evidence: Evidence) -> Iterator[Term]:
    outputs = evidence.comparison.target.outputs
    for number, name in enumerate(outputs):
        yield Term(f"the output {name}", select=(np.arange(len(outputs)) == number)[:, None, None])
    if len(outputs) != 1:
        yield Term("the whole result" if outputs else "the loss")
    for name in (option.name for option in evidence.interface.options if option.kind == "float"):

        def at(factor: float, case: Case, name: str = name) -> Expectation:
            return evidence.upstream(with_options(case, {name: factor * option_values(evidence.interface, case)[name]}))

        if _is_linear(evidence, at):
            label = _KL_TERM if "kl" in name else "the policy term" if "adv" in name else "the term"
            yield Term(f"{label} (scaled by {name})", lambda case, at=at: at(0.0, case), option=name)  # type: ignore[misc]


def _is_linear(evidence: Evidence, at: Callable[[float, Case], Expectation]) -> bool:
    """Tell whether an option matters, and doubling it doubles its effect, on the cases at hand."""
    matters = False
    for outcome in (*evidence.failing[:_TRIED], *evidence.matches[:_TRIED]):
        case, once = outcome.case, outcome.expectation
        none, twice = at(0.0, case), at(2.0, case)
        if not evidence.agrees(
            outcome, once.observation, combine((np.asarray(0.5), 0.5, none), (np.asarray(0.5), 0.5, twice))
        ):
            return False
        matters |= not evidence.agrees(outcome, once.observation, twice)
    return matters


def _fit(evidence: Evidence, term: Term) -> tuple[float, float]:
    """Estimate the factors on the term's value and gradient, where the term stands out most from rounding."""

    def factor(part: str) -> float:
        best, estimate = 0.0, 1.0
        for outcome in evidence.failing:
            ours, theirs = getattr(outcome.observed, part), getattr(outcome.expectation.observation, part)
            rest = getattr(term.rest(outcome.case).observation, part) if term.rest else 0.0
            if ours is None or theirs is None or rest is None or not theirs.size:
                continue
            share = (theirs - rest) * (term.select if part == "value" else 1.0)
            clarity = np.nan_to_num(np.abs(share) / getattr(outcome.expectation, f"{part}_scale")) * _precision(outcome)
            if clarity.max() > best:
                at = clarity.argmax()
                best, estimate = clarity.max(), 1 + float((ours - theirs).flat[at] / share.flat[at])
        return float(f"{estimate:.7g}") if math.isfinite(estimate) else 1.0

    return factor("value"), factor("gradient")


def _precision(outcome: Outcome) -> float:
    return {"float64": 1e9, "float32": 1e4}.get(outcome.case.dtype, 1.0)


def _name_factors(term: str, value: float, gradient: float) -> Cause:
    if (value, gradient) == (1.0, 0.0):
        return Cause("detach", f"{term} is detached from the graph")
    if value == gradient == 0.0:
        return Cause("term", f"{term} is missing")
    if (value, gradient) == (0.0, 1.0):
        return Cause("term", f"{term} is missing from the value, though not from the gradient")
    if value != gradient and 1.0 not in (value, gradient):
        return Cause("factor", f"constant factors on {term}: {value:g} on its value, and {gradient:g} on its gradient")
    factor = gradient if value == 1.0 else value
    what = term if value == gradient or "output" in term else f"the {'gradient' if value == 1.0 else 'value'} of {term}"
    return Cause(
        "factor", f"{what} has the opposite sign" if factor == -1 else f"a constant factor of {factor:.7g} on {what}"
    )


def _normalisers(interface: Interface) -> Iterator[tuple[str, Callable[[Case], float]]]:
    def total(role: str) -> Callable[[Case], float]:
        def count(case: Case) -> float:
            mask, values = interface.array(case, "mask"), interface.array(case, role)  # type: ignore[arg-type]
            assert mask is not None
            return float(np.sum(mask if values is None else mask * values.astype(float)))

        return count

    if "mask" not in interface.by_role:
        return
    active = total("mask")
    counts = {"the number of active tokens": active, "the sum of the weights": total("weight")}
    counts["the length"] = lambda case: interface.shape(case)[-1]
    counts["the number of rows"] = lambda case: interface.shape(case)[0] if "row" in interface.axes else 1
    for name, count in counts.items():
        yield f"divided by {name}", lambda case, count=count: 1 / (count(case) or 1)  # type: ignore[misc]
        yield f"multiplied by {name}", count
    yield (
        "divided by the length instead of the active tokens",
        lambda case: active(case) / (interface.tokens(case) or 1),
    )
    yield "whitened with the biased variance", lambda case: math.sqrt(active(case) / max(active(case) - 1, 1))
