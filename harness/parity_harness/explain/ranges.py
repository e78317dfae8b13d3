"""Finds the range that a difference is confined to, as the waivers that would cover it. Most differences have none."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity_harness.explain.evidence import Evidence
from parity_harness.judge.outcome import Outcome
from parity_harness.judge.waivers import covered, share_covered
from parity_harness.model.case import Array
from parity_harness.model.request import Waiver
from parity_harness.problems.drawing import edge_values

# A range that holds more than this share of the tokens on which the sides agree says nothing.
_MOST_COVERED = 0.2
# A bound is rounded to the fewest digits that move it by no more than this share.
_ROUNDING = 0.02


def confining_waivers(evidence: Evidence, failures: Sequence[Outcome]) -> tuple[Waiver, ...]:
    """`failures` are all that fail alike. A range is returned only once it is seen to clear each case at hand."""
    comparison = evidence.comparison
    if evidence.smallest.judgment.kind in ("edits", "shape") or len(evidence.failures) < 2:
        return ()
    for waivers in (*_of_whole_cases(evidence, failures), *_of_tokens(evidence, failures)):
        waived = replace(comparison, waivers=(*comparison.waivers, *waivers))
        touches_all = all(any(covered(w, comparison.problem, o.case).any() for w in waivers) for o in evidence.failing)
        if touches_all and all(waived.decide(outcome).status != "fail" for outcome in evidence.failing):
            return waivers
    return ()


def _of_whole_cases(evidence: Evidence, failures: Sequence[Outcome]) -> Iterator[tuple[Waiver, ...]]:
    interface = evidence.interface
    yield (Waiver("active_tokens", "", high=0),)
    yield (Waiver("group_size", "", high=1),)
    for option in interface.options:
        if option.kind not in ("choice", "bool"):
            continue
        failing = {interface.values(outcome.case).get(option.name) for outcome in (*evidence.failing, *failures)}
        agreeing = {interface.values(outcome.case).get(option.name) for outcome in evidence.matches}
        others = [choice for choice in edge_values(option) if choice not in failing]
        if None in failing or not agreeing - failing or (len(failing) > 1 and agreeing & failing):
            continue
        smallest = evidence.smallest.case
        tried = others if evidence.comparison.reference.is_live else []
        if all(
            evidence.comparison.evaluate(smallest.with_options({option.name: other})).status != "fail"
            for other in tried
        ):
            yield (Waiver(option.name, "", values=tuple(sorted(failing, key=repr))),)


def _of_tokens(evidence: Evidence, failures: Sequence[Outcome]) -> Iterator[tuple[Waiver, ...]]:
    """The steered failures lie right beside a threshold, and so give its place."""
    problem = evidence.comparison.problem
    steered = [outcome for outcome in failures if outcome.case.regime == "steered" and outcome.case.dtype == "float64"]
    seen: dict[str, list[Array]] = {}
    for outcome in (*evidence.failing, *steered):
        wrong = outcome.wrong_tokens(evidence.interface)
        for name, values in problem.quantities(outcome.case).items() if wrong is not None else ():
            seen.setdefault(name, []).append(values[wrong])
    for name, parts in seen.items():
        values = np.concatenate(parts)
        if name in ("active_tokens", "group_size") or not values.all() or not evidence.matches:
            continue
        above, below = values[values > 0], values[values < 0]
        waivers = [Waiver(name, "", low=_rounded_down(above.min()))] if above.size else []
        waivers += [Waiver(name, "", high=-_rounded_down(-below.max()))] if below.size else []
        shares = [share_covered(waivers, problem, outcome.case) for outcome in evidence.outcomes] if waivers else [1.0]
        is_near_zero = any(min(abs(waiver.low), abs(waiver.high)) < 0.01 for waiver in waivers)
        if len(evidence.matches) > len(evidence.failing) and np.mean(shares) <= _MOST_COVERED and not is_near_zero:
            yield tuple(waivers)


def _rounded_down(value: float) -> float:
    for digits in (1, 2, 3):
        step = 10.0 ** (math.floor(math.log10(value)) - digits + 1)
        rounded = float(f"{math.floor(value / step) * step:.{digits}g}")
        if rounded >= value * (1 - _ROUNDING):
            break
    return rounded
