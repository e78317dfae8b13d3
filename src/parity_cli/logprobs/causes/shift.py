"""A shift: moving t along its row closes most of the gap."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import MIN_TOKENS, Cause, Pairs
from parity_harness.contract.model import CauseLimits

MAX_SHIFT = 8


def find_shift(pairs: Pairs, limits: CauseLimits) -> Cause | None:
    """The estimate is positive if the trainer is late."""
    gap = np.minimum(np.abs(pairs.d), 1)
    if gap.mean() < limits.shift_gap:
        return None
    rows, positions = pairs.records["row"], pairs.records["position"]
    found = []
    for distance in range(1, MAX_SHIFT + 1):
        first, second = slice(None, -distance), slice(distance, None)
        paired = (rows[second] == rows[first]) & (positions[second] - positions[first] == distance)
        if np.count_nonzero(paired) < max(MIN_TOKENS / 2, len(gap) / 4):
            continue
        for shift, in_t, in_q in ((distance, second, first), (-distance, first, second)):
            before = gap[in_q][paired]
            after = np.minimum(np.abs(pairs.t[in_t] - pairs.q[in_q]), 1)[paired]
            gain = before - after
            large = gain.mean() >= max(before.mean() / 2, limits.shift_gap)
            if large and gain.mean() * math.sqrt(len(gain)) >= limits.significance * gain.std():
                found.append(Cause("shift", shift, {"gap_before": before.mean(), "gap_after": after.mean()}))
    return min(found, key=lambda cause: round(cause.evidence["gap_after"], 3), default=None)
