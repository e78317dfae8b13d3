"""The cause in which each token's policy term is right, but other tokens are kept than upstream keeps."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from parity_harness.case import Array, Case, Expectation, Observation
from parity_harness.explain.evidence import Evidence
from parity_harness.explain.substitutions import UNLIMITED
from parity_harness.interface import with_array, with_options
from parity_harness.result import Cause

_POINTS, _ROUNDS = 65, 4


def trust_region(evidence: Evidence) -> Cause | None:
    interface, live, smallest = evidence.interface, evidence.comparison.live, evidence.smallest
    wrong = smallest.judgment.gradient_wrong
    if live is None or wrong is None or not {"advantage", "sampler"} <= interface.by_role.keys():
        return None
    advantage = interface.by_role["advantage"].name
    limits = _limits(evidence)
    observed = {outcome.case: outcome.observed.gradient for outcome in (*evidence.failing, *evidence.matches)}

    def as_decided(case: Case) -> Expectation:
        """Predict upstream with no limits, on the tokens that the candidate's gradient shows it kept."""
        unlimited = with_options(case, dict.fromkeys(limits, UNLIMITED))
        dropped = with_array(unlimited, advantage, np.zeros_like(case.arrays[advantage]))
        ours, kept, gone = observed[case], *(evidence.upstream(c).observation.gradient for c in (unlimited, dropped))
        if ours is None or kept is None or gone is None:
            return Expectation(Observation())
        keeps = np.abs(ours - kept) <= np.abs(ours - gone)
        return evidence.upstream(with_array(unlimited, advantage, case.arrays[advantage] * keeps))

    if not limits or not evidence.predicts(as_decided):
        return None
    token = {
        f.name: float(smallest.case.arrays[f.name][wrong][0]) for f in interface.present(smallest.case) if f.is_float
    }
    trainer, sampler = (token[interface.by_role[role].name] for role in ("trainer", "sampler"))
    scan = _Scan(evidence, token)
    sign = math.copysign(1.0, token[advantage])
    # It is the region only if the same probabilities differ at any size of advantage, and at any position.
    if not all(np.all(scan.differs(np.full(3, trainer), size * sign)) for size in (1.0, 8.0)):
        return None
    if trainer == sampler and not scan.differs(trainer + np.array([-1e-3, 1e-3]), sign).all():
        return Cause("region", "a trust region whose edge is inclusive (>= for >): a token exactly on it is dropped")
    differences = [text for side in (sign, -sign) for text in scan.describe(side)]
    differences = differences if len(differences) <= 2 else [*differences[:2], "the other sign differs too"]
    where = f"at inference probability {math.exp(sampler):.4g}, " + "; ".join(differences)
    return Cause("region", f"a different trust region: {where}" if differences else "a different trust region")


def _limits(evidence: Evidence) -> list[str]:
    """Return the options that upstream compares something with."""
    assert evidence.comparison.live is not None
    case = evidence.smallest.case
    own = evidence.comparison.live.side.target.interface  # in a diff, it has options that the other side lacks
    floats = [option.name for option in own.options if option.kind == "float"]
    marked = {name: 0.3 + number / 64 for number, name in enumerate(floats)}
    decisions = evidence.comparison.live.side.trace(with_options(case, marked)).decisions
    seen = {abs(decision.constant) for decision in decisions if decision.constant is not None}
    return [name for name in floats if marked[name] in seen]


def _past(change: float) -> str:
    return f"dropped past {abs(change):.6f}".rstrip("0").rstrip(".")


class _Scan:
    """Moves the trainer's probability of one token, and sees where each side keeps it."""

    def __init__(self, evidence: Evidence, token: dict[str, float]) -> None:
        assert evidence.comparison.live is not None
        self.evidence, self.token, self.roles = evidence, token, evidence.interface.by_role
        self.sides: list[Callable[[Case], Observation]] = [
            evidence.comparison.live.native,
            evidence.comparison.candidate.observe,
        ]

    def differs(self, logprobs: Array, advantage: float) -> Array:
        theirs, ours = (self._keeps(side, logprobs, advantage) for side in self.sides)
        return theirs != ours

    def describe(self, advantage: float) -> list[str]:
        parts = []
        for end, verb in ((1.0, "rises"), (1e-6 * math.exp(self.token[self.roles["sampler"].name]), "falls")):
            theirs, ours = (self._edge(side, advantage, end) for side in self.sides)
            if ours != theirs:
                parts.append(
                    f"with a {'positive' if advantage > 0 else 'negative'} advantage, a token whose probability {verb} "
                    f"is {ours} (upstream: {theirs})"
                )
        return parts

    def _edge(self, side: Callable[[Case], Observation], advantage: float, end: float) -> str:
        start = low = math.exp(self.token[self.roles["sampler"].name])
        for _ in range(_ROUNDS):
            points = np.linspace(low, end, _POINTS)
            dropped = np.flatnonzero(~self._keeps(side, np.log(points), advantage)[1:])
            if not len(dropped):
                return "never dropped" if low == start else _past(end - start)
            low, end = points[dropped[0]], points[dropped[0] + 1]
        return _past(end - start)

    def _keeps(self, side: Callable[[Case], Observation], logprobs: Array, advantage: float) -> Array:
        """A token is kept if its advantage makes a difference to its gradient."""
        smallest, gradients = self.evidence.smallest.case, []
        for value in (advantage, 0.0):
            columns = {name: np.full(len(logprobs), other) for name, other in self.token.items()}
            columns[self.roles["trainer"].name] = np.minimum(logprobs, 0.0)
            columns[self.roles["advantage"].name] = np.full(len(logprobs), value)
            case = self.evidence.comparison.target.token_case(columns, "float64", "steered")
            arrays = {name: array for name, array in case.arrays.items() if name in smallest.arrays}
            gradient = side(replace(case, arrays=arrays, options=smallest.options)).gradient
            gradients.append(np.zeros(len(logprobs)) if gradient is None else gradient.ravel())
        return gradients[0] != gradients[1]
