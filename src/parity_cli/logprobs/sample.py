"""A bounded sample of the active tokens, for the causes and the plots. It is the same in every file format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from parity_cli.logprobs.tokens import Active
from parity_cli.logprobs.totals import KINDS

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped

MAX_TOKENS = 1 << 18
# A shift shows only between neighbours, so tokens are drawn in runs.
_RUN = 128
# Multiples of the golden ratio spread evenly, and fall in step with no period in the data.
_GOLDEN = (5**0.5 - 1) / 2

_TOKEN = np.dtype(
    [("t", "f8"), ("q", "f8"), ("slot", "i8"), ("depth", "i8"), ("lot", "f8"), *((kind, "i4") for kind in KINDS)]
)


class Sample:
    """Keeps every token until it is full, and from then on halves its rate whenever it fills again.

    `slot` is a token's place with rows laid far apart, and `depth` counts the active tokens before it in its row.
    """

    def __init__(self) -> None:
        self._kept = np.zeros(MAX_TOKENS, _TOKEN)
        self._size = 0
        self._rate = 1.0
        self._tokens = self._slots = self._depth = 0

    @property
    def tokens(self) -> Shaped[np.ndarray, " tokens"]:
        return self._kept[: self._size]

    def add(self, active: Active, codes: Mapping[str, Int[np.ndarray, " rows"]]) -> None:
        count, chunk = len(active.d), active.chunk
        runs = np.arange(self._tokens // _RUN, (self._tokens + count - 1) // _RUN + 1)
        while True:
            chosen = (runs[runs * _GOLDEN % 1 < self._rate, None] * _RUN + np.arange(_RUN)).ravel() - self._tokens
            chosen = chosen[(chosen >= 0) & (chosen < count)]
            if self._size + len(chosen) <= MAX_TOKENS:
                break
            self._rate /= 2
            survivors = self.tokens[self.tokens["lot"] < self._rate]
            self._size = len(survivors)
            self._kept[: self._size] = survivors

        depth = self._depth if chunk.position else 0
        rows = np.searchsorted(active.starts, chosen, side="right") - 1
        new = self._kept[self._size : self._size + len(chosen)]
        new["t"], new["q"] = active.t[chosen], active.q[chosen]
        new["slot"] = self._slots + active.index[chosen] + _RUN * rows
        new["depth"] = depth + chosen - active.starts[rows]
        new["lot"] = (chosen + self._tokens) // _RUN * _GOLDEN % 1
        for kind in KINDS:
            new[kind] = codes[kind][rows]
        self._size += len(chosen)
        self._tokens += count
        self._slots += int(chunk.starts[-1]) + _RUN * len(chunk.numbers)
        self._depth = depth + count
