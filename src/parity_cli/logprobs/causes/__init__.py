"""Recognises the structured faults. A wrong cause is worse than none, so each test also rules out its look-alikes."""

import numpy as np

from parity_cli.logprobs.causes.entropy import find_hidden_sampling
from parity_cli.logprobs.causes.model import MIN_TOKENS, RELIABLE_TOKENS, Cause, Pairs
from parity_cli.logprobs.causes.penalty import find_penalty
from parity_cli.logprobs.causes.shift import find_shift
from parity_cli.logprobs.causes.temperature import find_temperature
from parity_cli.logprobs.causes.truncation import find_truncation
from parity_harness.contract.model import CauseLimits

__all__ = ["MIN_TOKENS", "RELIABLE_TOKENS", "Cause", "Pairs", "find_causes"]

# Correlations of t and q. Even 4-bit weights leave 0.9, and logprobs of other tokens have about 0.
_RELATED = 0.7
_UNRELATED = 0.35


def find_causes(pairs: Pairs, limits: CauseLimits) -> list[Cause]:
    """Name the faults that some active tokens show."""
    if len(pairs.t) < MIN_TOKENS:
        return []
    if shift := find_shift(pairs, limits):
        return [shift]
    if pairs.has_filler or not all(np.ptp(side) > 0 and side.mean() < 0 for side in (pairs.t, pairs.q)):
        return []
    correlation = float(np.corrcoef(pairs.t, pairs.q)[0, 1])
    if correlation < _UNRELATED and _are_far_apart(pairs):
        return [Cause("unrelated", correlation)]
    temperature = find_temperature(pairs, limits)
    if correlation < _RELATED:  # a very low temperature flattens one side towards 0
        return [temperature] if temperature else []

    penalty = find_penalty(pairs, limits, tempered=temperature is not None)
    if penalty:  # it moves the repeated tokens, which are the likelier, much as a temperature would
        temperature = find_temperature(Pairs(pairs.records[~pairs.repeated]), limits)
    truncation = find_truncation(pairs, limits, temperature=temperature, penalised=penalty is not None)
    found = [cause for cause in (truncation, temperature, penalty) if cause]
    if not found and (hidden := find_hidden_sampling(pairs, limits)):
        return [hidden]
    return found


def _are_far_apart(pairs: Pairs) -> bool:
    """Nearly greedy sampling also leaves no correlation, but one side is then about 0 and the other not far below."""
    is_greedy = max(pairs.t.mean(), pairs.q.mean()) > -0.25
    return len(pairs.d) >= RELIABLE_TOKENS and bool(np.median(np.abs(pairs.d)) > (3 if is_greedy else 0.5))
