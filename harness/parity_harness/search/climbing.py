"""Flips a decision that the sweep only ever saw go one way, such as one on a statistic of the whole sequence.

It starts from the case that came nearest, changes it as a whole, and keeps whichever change comes nearer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from parity_harness.model.case import Array, Case
from parity_harness.model.dtypes import round_to
from parity_harness.model.interface import LOGPROBS, Field
from parity_harness.model.trace import Site, Ways
from parity_harness.problems.base import Problem
from parity_harness.problems.drawing import Rng, draw_option, generator, magnitude, pick

Observe = Callable[[Sequence[Case]], list[dict[Site, Ways]]]

_ROUNDS = 8
_TRIES = 12
# The search gives up after so many rounds that come no nearer.
_PATIENCE = 2
_MAX_TOKENS = 20_000
_MAX_LOG_RATIO = 30.0


def climb(problem: Problem, observe: Observe, site: Site, start: Case, known: Ways) -> list[Case]:
    """Return some cases on which the decision at `site` goes the way that `known` did not, or none."""
    rng = generator("climb", site.line)
    best, distance, stalled = start, known.distance, 0
    for _ in range(_ROUNDS):
        tries = [_changed(rng, problem, best) for _ in range(_TRIES)]
        seen = [(case, ways[site]) for case, ways in zip(tries, observe(tries), strict=True) if site in ways]
        flipped = [case for case, ways in seen if (ways.below if known.above else ways.above)]
        if flipped:
            return flipped
        nearer = [(ways.distance, number) for number, (_, ways) in enumerate(seen) if ways.distance < distance]
        stalled = 0 if nearer else stalled + 1
        if stalled == _PATIENCE:
            break
        if nearer:
            distance, number = min(nearer)
            best = seen[number][0]
    return []


def _changed(rng: Rng, problem: Problem, case: Case) -> Case:
    for _ in range(pick(rng, (1, 1, 2))):
        case = pick(rng, list(_changes(rng, problem, case)))()
    return case


def _changes(rng: Rng, problem: Problem, case: Case) -> Iterator[Callable[[], Case]]:
    interface = problem.interface
    for axis, length in zip(interface.axes, interface.shape(case), strict=True):
        size = max(round(length * pick(rng, (0.25, 2, 4, 16))), 1)
        if length and size * interface.tokens(case) // length <= _MAX_TOKENS:
            yield partial(interface.take, case, axis, np.arange(size) % length)
    for option in interface.options:
        if option.kind == "float":
            yield partial(case.with_options, {option.name: draw_option(rng, option)})
    for field in interface.present(case):
        if case.arrays[field.name].size and (field.is_float or field.role == "mask"):
            yield partial(_with_other_values, rng, problem, case, field)
    yield lambda: case


def _with_other_values(rng: Rng, problem: Problem, case: Case, field: Field) -> Case:
    values, ratio = case.arrays[field.name], problem.interface.ratio
    if field.role == "mask":
        drawn = rng.random(values.shape) < pick(rng, (0.02, 0.5, 1.0))
        return case.with_array(field.name, pick(rng, (values | drawn, values & drawn, drawn)))
    log_ratio = problem.log_ratio(case)
    if ratio and field == ratio[0] and log_ratio is not None:
        moved = _reshaped(rng, log_ratio).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
        return case.with_array(field.name, round_to(np.minimum(values - log_ratio + moved, 0.0), case.dtype))
    moved = _reshaped(rng, values.astype(float)).clip(-1e6, 1e6)
    moved = -np.abs(moved) if field.role in LOGPROBS else moved
    changed = case.with_array(field.name, round_to(moved, case.dtype))
    if ratio and field == ratio[1] and log_ratio is not None:  # the new logprobs follow, so that the ratio stays
        changed = changed.with_array(ratio[0].name, round_to(np.minimum(moved + log_ratio, 0.0), case.dtype))
    return changed


def _reshaped(rng: Rng, values: Array) -> Array:
    """Change one statistic of an array: its size, mean, spread, sign, order, or its largest element."""
    factor = magnitude(rng, 0.03, 30.0)
    mean, size = values.mean(), np.abs(values).max() or 1.0
    is_one = np.arange(values.size).reshape(values.shape) == rng.integers(values.size)
    changes = (
        lambda: values * factor,
        lambda: values + pick(rng, (-1, 1)) * size * min(factor, 3.0),
        lambda: mean + (values - mean) * factor,
        lambda: values - mean,
        lambda: pick(rng, (-1, 1)) * np.abs(values),
        lambda: np.sort(values)[..., :: pick(rng, (-1, 1))],
        lambda: np.where(is_one, pick(rng, (-1, 1)) * size * 8, values / 8),
        lambda: np.full_like(values, values[is_one][0]),
    )
    return pick(rng, changes)()
