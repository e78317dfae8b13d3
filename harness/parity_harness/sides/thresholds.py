"""Finds the tokens that lie within rounding of one of the reference's thresholds.

Correct code may decide such a token either way, and its whole term moves. So the token is set aside; the allowance
is never widened for it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parity_harness.model.case import Array, Case
from parity_harness.model.dtypes import FORMATS, grid
from parity_harness.model.trace import Decision
from parity_harness.sides.runner import Runner


def near_thresholds(runner: Runner, case: Case, eps: float, dtype: str) -> Array:
    shape = runner.interface.shape(case)
    margin = eps * FORMATS[grid(case.dtype)].eps
    base = runner.trace(replace(case, dtype="float64")).decisions
    nudged = [runner.problem.nudged(case, margin), runner.problem.nudged(case, -margin)]
    in_own_dtype = [] if dtype == "float64" else [replace(case, dtype=dtype)]
    tokens = np.zeros(shape, bool)
    elsewhere = False
    for variant in (*nudged, *in_own_dtype):
        others = runner.trace(variant).decisions
        elsewhere |= len(others) != len(base)
        for ours, theirs in zip(base, others, strict=False):
            # Rounding cannot sway an input that is compared as it is. At a kink, the value is the same either way.
            is_harmless = ours.kind == "kink" if variant in in_own_dtype else ours.exact
            if is_harmless:
                continue
            changed = _changed(ours, theirs)
            if ours.kind == "test" and not ours.exact:  # equivalent code may underflow a little sooner or later
                changed = changed | ((ours.gap != 0) & (np.abs(ours.gap) < FORMATS[dtype].tiny))
            if changed.shape in (shape, (1, *shape)):
                tokens |= changed.reshape(shape)
            elif len(shape) == 2 and changed.shape in ((shape[0],), (shape[0], 1)) and ours.kind != "ranking":
                tokens |= changed.reshape(-1, 1)
            else:
                elsewhere |= bool(changed.any())
    # A decision that belongs to no one token may only follow from one that does, as a count of dropped tokens would.
    return tokens if tokens.any() else np.full(shape, elsewhere)


def _changed(ours: Decision, theirs: Decision) -> Array:
    if ours.site != theirs.site or ours.taken.shape != theirs.taken.shape:
        return np.asarray(True)
    return np.asarray((ours.taken != theirs.taken) & (ours.taken == ours.taken))
