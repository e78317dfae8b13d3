"""Finds numbers in a region by trying many, which is quick where the region is wide."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from parity_harness.model.case import Array
from parity_harness.problems.drawing import Rng, generator, magnitudes, signs
from parity_harness.search.proof.decider.solver import Conditions
from parity_harness.search.proof.evaluation import evaluator_of
from parity_harness.search.proof.terms import NIL, Variable

_POINTS = 3000
# The sizes of the numbers that are tried, ordinary ones first.
_SIZES = ((0.05, 3.0), (1e-3, 60.0))
_LEAST_MARGIN = 1e-3
_AMPLE_MARGIN = 0.05


def guess(conditions: Conditions, usual: Mapping[str, float]) -> dict[Variable, float] | None:
    variables = sorted({variable for whole in conditions for variable in whole.variables}, key=repr)
    if any(atom.op in ("sum", "call") for whole in conditions for atom in whole.atoms):
        return None
    rng = generator("guess")
    for sizes in _SIZES:
        columns = {variable: _column(rng, variable, sizes, usual.get(variable.name)) for variable in variables}
        evaluate = evaluator_of(columns.__getitem__)
        margin = np.full(_POINTS, _AMPLE_MARGIN)
        for whole, allowed in conditions.items():
            values = np.ravel(evaluate(whole.term))
            room = _AMPLE_MARGIN if allowed == NIL else np.abs(values)
            margin = np.minimum(margin, np.where(np.isin(np.sign(values), list(allowed)), room, 0.0))
        if margin.max() >= _LEAST_MARGIN:
            plain = sum(column == usual.get(variable.name) for variable, column in columns.items())
            best = np.argmax(np.where(margin == margin.max(), plain, -1))
            return {variable: float(column[best]) for variable, column in columns.items()}
    return None


def _column(rng: Rng, variable: Variable, sizes: tuple[float, float], usual: float | None) -> Array:
    """Return values within a variable's bounds. Those that are not are replaced by NaN."""
    if variable.kind == "truth":
        return rng.integers(0, 2, _POINTS).astype(float)
    lowest = next((bound for bound in (variable.ge, variable.gt) if bound is not None), None)
    highest = next((bound for bound in (variable.le, variable.lt) if bound is not None), None)
    steps = np.where(rng.random(_POINTS) < 0.05, 0.0, magnitudes(rng, *sizes, _POINTS))
    if lowest is not None:
        values = lowest + steps
    else:
        values = steps * signs(rng, _POINTS) if highest is None else highest - steps
    values = np.round(values, 0 if variable.kind == "integer" else 3)
    values = values if usual is None else np.where(rng.random(_POINTS) < 0.5, usual, values)
    tests = ((np.less, variable.ge), (np.less_equal, variable.gt), (np.greater, variable.le), (np.greater_equal, variable.lt))
    for is_beyond, bound in tests:
        values = values if bound is None else np.where(is_beyond(values, bound), np.nan, values)
    return values
