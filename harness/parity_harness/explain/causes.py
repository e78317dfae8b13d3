"""Names a cause from the evidence alone. A wrong cause is worse than none, so each is a tested prediction."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from parity_harness.explain import circumstances
from parity_harness.explain.evidence import Evidence
from parity_harness.explain.region import trust_region
from parity_harness.explain.substitutions import substitution
from parity_harness.explain.terms import lies_in_term, varying_factor, wrong_factor
from parity_harness.reference.recorded import Unanswerable
from parity_harness.result import Cause

STATE = Cause("state", "state that is kept between calls, or randomness")
_OF_INVARIANCE = {
    "repeat": STATE,
    "after_others": STATE,
    "masked_values": Cause("mask", "a mask that leaks: values at masked positions reach the result"),
}
# The most specific come first.
_OF_NUMBERS = (
    circumstances.default,
    circumstances.backward,
    circumstances.empty_mask,
    substitution,
    wrong_factor,
    circumstances.extra_operation,
    circumstances.missing_operation,
    circumstances.half_precision,
    circumstances.size_or_dtype,
    varying_factor,
    trust_region,
    circumstances.needs_mask_or_weights,
    lies_in_term,
)
_OF_CRASHES = (circumstances.empty_mask, circumstances.size_or_dtype)


def find_cause(evidence: Evidence) -> Cause | None:
    smallest = evidence.smallest
    if smallest.check:
        return _OF_INVARIANCE.get(smallest.check)
    if smallest.judgment.kind == "edits":
        return Cause("edit", f"an in-place operation that edits the input {', '.join(smallest.observed.edited)}")
    if smallest.judgment.kind == "off_graph":
        return circumstances.empty_mask(evidence) or Cause("detach", "the loss is detached from the graph")
    for test in _OF_NUMBERS if smallest.judgment.is_numeric else _OF_CRASHES:
        with suppress(Unanswerable):
            if cause := test(evidence):
                return cause
    return None


def find_region(evidence: Evidence) -> str:
    """Return the ranges of the inputs at the tokens whose gradient differs."""
    interface = evidence.interface
    seen: dict[str, list[float]] = {}
    for outcome in evidence.failing:
        wrong = outcome.judgment.gradient_wrong
        columns = {
            f.name: outcome.case.arrays[f.name]
            for f in interface.present(outcome.case)
            if not f.optional and f.is_float
        }
        for name, values in {"log-ratio": interface.log_ratio(outcome.case), **columns}.items():
            if wrong is not None and values is not None and values.shape == wrong.shape:
                seen.setdefault(name, []).extend(values[wrong].tolist())
    return ", ".join(f"{name} from {np.min(values):.4g} to {np.max(values):.4g}" for name, values in seen.items())
