"""The sums over every active token, from which the aggregates and the breakdowns follow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from parity_cli.logprobs.tokens import Active
from parity_harness.contract.model import LogprobLimits

if TYPE_CHECKING:
    from jaxtyping import Float, Int

KINDS = ("environment", "step", "file")
MAX_GROUPS = 10_000
WORST_TOKENS = 5
_UNNAMED, _OTHERS = "(none)", "(others)"
_VERL_WEIGHT_CAP = 2.0


@dataclass(frozen=True)
class Group:
    """The aggregates of one step, environment or file."""

    name: str
    active_tokens: int
    mean_dlogp: float
    mean_abs_dlogp: float
    approx_kl0: float
    multiplicative_error: float
    max_abs_dlogp: float


@dataclass(frozen=True)
class Token:
    file: str
    row: int
    position: int
    token_id: int | None
    trainer: float
    sampler: float
    dlogp: float


class Breakdown:
    """Running sums by one kind of label."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._sums = np.zeros((MAX_GROUPS + 1, 5))
        self._largest = np.zeros(MAX_GROUPS + 1)

    def codes(self, labels: Sequence[str | None] | str | None, rows: int) -> Int[np.ndarray, " rows"]:
        if labels is None or isinstance(labels, str):
            return np.full(rows, self._code(labels))
        known = {label: self._code(label) for label in dict.fromkeys(labels)}
        return np.array([known[label] for label in labels])

    def _code(self, label: str | None) -> int:
        name = _UNNAMED if label is None else label
        full = name not in self._codes and len(self._codes) >= MAX_GROUPS
        return self._codes.setdefault(_OTHERS if full else name, len(self._codes))

    def add(
        self, codes: Int[np.ndarray, " rows"], sums: Float[np.ndarray, "rows 5"], largest: Float[np.ndarray, " rows"]
    ) -> None:
        runs = np.flatnonzero(np.diff(codes, prepend=-1))
        np.add.at(self._sums, codes[runs], np.add.reduceat(sums, runs))
        np.maximum.at(self._largest, codes, largest)

    def groups(self) -> dict[int, Group]:
        """Return the groups that have an active token, by code; none if no row had a label."""
        groups = {}
        for name, code in self._codes.items():
            count, *sums = self._sums[code].tolist()
            if count and self._codes.keys() != {_UNNAMED}:
                d, size, k3, error = (total / count for total in sums)
                groups[code] = Group(name, int(count), d, size, k3, error, float(self._largest[code]))
        return groups


class Totals:
    """Takes chunks one by one, in constant memory."""

    def __init__(self, limits: LogprobLimits) -> None:
        self.breakdowns = {kind: Breakdown() for kind in KINDS}
        self.worst: list[Token] = []
        self.tokens = 0
        self.highest = -math.inf
        self._low, self._high = math.log(limits.clip_low), math.log(limits.clip_high)
        self._sums = np.zeros(11)

    def add(self, active: Active, codes: dict[str, Int[np.ndarray, " rows"]]) -> None:
        d = active.d
        size, excess = np.abs(d), np.expm1(d)  # exp(d) - 1 - d, taken plainly, goes negative
        counts = np.diff(active.starts)
        filled = counts > 0
        starts = active.starts[:-1][filled]
        by_row = [counts[filled], *(np.add.reduceat(term, starts) for term in (d, size, excess - d, np.exp(size)))]
        sums, largest = np.stack(by_row, axis=1), np.maximum.reduceat(size, starts)
        for kind, breakdown in self.breakdowns.items():
            breakdown.add(codes[kind][filled], sums, largest)

        clipped = np.count_nonzero(d < self._low) + np.count_nonzero(d > self._high)
        ratio = excess + 1
        sampler = np.exp(active.q)
        trainer, capped = sampler * ratio, np.minimum(ratio, _VERL_WEIGHT_CAP, out=ratio)
        pairs = ((capped, capped), (trainer, trainer), (sampler, sampler), (trainer, sampler))
        products = [np.einsum("i,i", *pair) for pair in pairs]  # np.dot would start threads
        self._sums += [*sums[:, [1, 3, 4]].sum(axis=0), clipped, capped.sum(), trainer.sum(), sampler.sum(), *products]
        self.tokens += len(d)
        self.highest = max(self.highest, float(active.t.max()), float(active.q.max()))
        self._keep_worst(active, size, float(largest.max()))

    def _keep_worst(self, active: Active, size: Float[np.ndarray, " tokens"], largest: float) -> None:
        bar = abs(self.worst[-1].dlogp) if len(self.worst) == WORST_TOKENS else 0.0
        if largest <= bar:
            return
        above = np.flatnonzero(size > bar)
        chunk = active.chunk
        for token in above[np.argsort(-size[above], kind="stable")[:WORST_TOKENS]]:
            index = int(active.index[token])
            known = "token" in chunk.tokens and np.isfinite(chunk.tokens["token"][index])
            token_id = int(chunk.tokens["token"][index]) if known else None
            t, q, d = (float(side[token]) for side in (active.t, active.q, active.d))
            self.worst.append(Token(str(chunk.file), *chunk.locate(index), token_id, t, q, d))
        self.worst = sorted(self.worst, key=lambda token: -abs(token.dlogp))[:WORST_TOKENS]

    def aggregates(self) -> dict[str, float | None]:
        """Return the means over tokens. A statistic that the tokens do not define is None."""
        d, k3, error, clipped, weight, t, q, weight_squared, tt, qq, tq = (self._sums / self.tokens).tolist()
        t_spread, q_spread = tt - t * t, qq - q * q
        varied = t_spread > 1e-12 * tt and q_spread > 1e-12 * qq and t_spread * q_spread > 0
        return {
            "active_tokens": self.tokens,
            "max_abs_dlogp": abs(self.worst[0].dlogp) if self.worst else 0.0,
            "approx_kl0": k3,
            "clipfrac0": clipped,
            "k1": 0.0 - d,
            "multiplicative_error": error,
            "effective_sample_size": weight * weight / weight_squared if weight_squared else None,
            "pearson": max(-1.0, min(1.0, (tq - t * q) / math.sqrt(t_spread * q_spread))) if varied else None,
        }
