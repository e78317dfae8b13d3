"""A prompt that differs: the gap is largest on the first tokens. Quantised weights lean that way too."""

import math

import numpy as np

from parity_cli.logprobs.causes.model import Cause, Pairs
from parity_cli.logprobs.gaps import log_gaps
from parity_harness.contract.model import CauseLimits

FIRST_TOKENS = 4
# A missing system prompt gives 2 to 2.3 in rows of 50 tokens, and more in longer ones. 4-bit weights give up to 2.
WORTH_A_HINT = 1.5
WORTH_A_NAME = 3.0


def find_prompt(pairs: Pairs, limits: CauseLimits) -> Cause | None:
    """The estimate is the typical gap on each row's first tokens, over that on the later ones."""
    gaps, weights = log_gaps(pairs.t, pairs.q)
    first = pairs.records["depth"] < FIRST_TOKENS
    if weights[first].sum() < 1 or weights[~first].sum() < 1:
        return None
    early, late = (float(np.average(gaps[part], weights=weights[part])) for part in (first, ~first))
    error = math.sqrt((1 / weights[first].sum() + 1 / weights[~first].sum()) / pairs.fresh)
    if early - late < max(math.log(WORTH_A_HINT), limits.significance / 2 * error) or math.exp(early) < limits.row_gap:
        return None
    return Cause("prompt", math.exp(early - late))
