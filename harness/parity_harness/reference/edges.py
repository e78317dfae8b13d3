"""Finds the tokens that lie within rounding of one of upstream's thresholds.

Correct code may decide such a token either way, and its whole term moves. So the token is set aside; the allowance
is never widened for it.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.decision import Decision
from parity_harness.dtypes import FORMATS, grid
from parity_harness.interface import LOGPROBS, Interface
from parity_harness.sides.side import Side


def near_edges(side: Side, case: Case, edge_eps: float, dtype: str) -> Array:
    """Return the tokens for which a decision changes if the inputs move by `edge_eps` eps, or if it runs in `dtype`."""
    interface = side.target.interface
    shape = interface.shape(case)
    margin = edge_eps * FORMATS[grid(case.dtype)].eps
    base = side.trace(replace(case, dtype="float64")).decisions
    tokens, elsewhere = np.zeros(shape, bool), False
    variants = [(_moved(interface, case, margin), False), (_moved(interface, case, -margin), False)]
    for variant, is_native in variants + [(replace(case, dtype=dtype), True)] * (dtype != "float64"):
        others = side.trace(variant).decisions
        elsewhere |= len(others) != len(base)
        for ours, theirs in zip(base, others, strict=False):
            if ours.kind == "kink" if is_native else ours.exact:
                continue
            changed = _changed(ours, theirs)
            if ours.kind == "test" and not ours.exact:  # equivalent code may underflow a little sooner or later
                changed = changed | ((ours.gap != 0) & (np.abs(ours.gap) < FORMATS[dtype].tiny))
            if changed.shape == shape:
                tokens |= changed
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


def _moved(interface: Interface, case: Case, margin: float) -> Case:
    """Move the trainer's logprobs against the others. Equal logprobs move together: their tie is exact in any code."""
    trainer, arrays = interface.array(case, "trainer"), dict(case.arrays)
    # Code may reach the trainer's probability through the ratio, and so carry the log-ratio's rounding into it.
    log_ratio = interface.log_ratio(case)
    rise = 0.0 if log_ratio is None else np.maximum(log_ratio, 0.0) / 4
    for field in interface.present(case):
        values = case.arrays[field.name].astype(np.float64)
        if field.role in LOGPROBS:  # a logprob's exponential is rounded too, whatever its own size
            direction = 1 if trainer is None else np.where(values == trainer, 1, -1)
            arrays[field.name] = values + direction * margin * (np.abs(values) + 1 + rise)
        elif field.is_float:
            pattern = np.random.default_rng(0).choice((-1, 1), values.shape)
            arrays[field.name] = values * (1 + pattern * margin)
    return replace(case, arrays=arrays, dtype="float64")
