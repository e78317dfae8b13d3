"""Says in one sentence how a case failed, and under which of the four judgments."""

from __future__ import annotations

import numpy as np

from parity_harness.comparison import Outcome
from parity_harness.targets.base import Target

_WHEN = {
    "repeat": "when the same call is made twice",
    "after_others": "when other calls come before it and before its backward pass",
    "masked_values": "with other finite values at the masked positions",
    "padding": "when masked padding is appended",
    "chunking": "when the sequence is given in two chunks",
    "strided": "when the inputs are not contiguous",
}


def judgment(outcome: Outcome, *, invariance: bool) -> str:
    kind = outcome.judgment.kind
    what = "gradient" if kind in ("gradient", "off_graph") else "forward"
    return f"{what}_{'invariance' if invariance or outcome.check or kind == 'edits' else 'accuracy'}"


def message(outcome: Outcome, target: Target) -> str:
    observed, kind = outcome.observed, outcome.judgment.kind
    value = "loss"
    if target.outputs:
        wrong = outcome.judgment.value_wrong
        names = [name for at, name in enumerate(target.outputs) if wrong is None or wrong[at].any()]
        value = f"output ({' and '.join(names)})"
    if kind == "raises":
        return f"The adapter {observed.error}" + (f", {_WHEN[outcome.check]}" if outcome.check else "")
    if kind == "shape":
        assert observed.value is not None and outcome.expectation.observation.value is not None
        ours, theirs = (list(side.shape[1:]) for side in (observed.value, outcome.expectation.observation.value))
        return f"The result has the shape {ours}, and upstream's has {theirs}"
    if kind == "edits":
        return f"The adapter changes its input {', '.join(observed.edited)}, which the trainer goes on using"
    if kind == "off_graph":
        return f"The {value} is not on the graph, so it gives no gradient"
    if outcome.check:
        return f"The {'gradient' if kind == 'gradient' else value} changes {_WHEN[outcome.check]}"
    where = " in upstream's compute_loss, on packed sequences" if outcome.case.packed else ""
    if observed.value is not None and not np.isfinite(observed.value).all():
        what = "NaN" if np.isnan(observed.value).any() else "infinite"
        return f"The {value} is {what} where upstream's is finite{where}"
    if kind == "gradient":
        return f"The {value} agrees but its gradient does not{where}"
    if kind == "value" and observed.gradient is not None:
        return f"The {value} differs though its gradient agrees{where}"
    return f"The {value} and its gradient differ{where}" if kind == "both" else f"The {value} differs{where}"
