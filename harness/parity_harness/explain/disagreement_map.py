"""Maps where the sides disagree, over the new and the old probability of a single token."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from parity_harness.judge.comparison import Comparison
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case
from parity_harness.model.result import DisagreementMap

# A tail on a log scale, then even steps that no difference of two round thresholds falls on.
_PROBABILITIES = (1e-16, 1e-12, 1e-9, 1e-6, 1e-4, 1e-2, *((np.arange(23) + 0.5) / 23).tolist())
_CODES = {None: 0, "value": 1, "gradient": 2, "off_graph": 2}


def draw_map(comparison: Comparison, like: Case) -> DisagreementMap | None:
    """Use the options, totals and optional inputs of `like`, so that the map shows that case's fault."""
    interface, roles = comparison.interface, comparison.interface.by_role
    if not comparison.reference.is_live or not {"new", "old", "advantage"} <= roles.keys():
        return None
    kept = [field.name for field in interface.fields if not field.optional or field.name in like.arrays]

    def token(new: float, old: float, advantage: float) -> Case:
        values = {"new": new, "old": old, "advantage": advantage}
        case = comparison.problem.token_case(
            {roles[r].name: np.array([v]) for r, v in values.items()}, "float32", "map"
        )
        arrays = {name: case.arrays[name] for name in kept}
        return replace(case.with_options(like.options), arrays=arrays, totals=like.totals)

    logprobs, cells = np.log(_PROBABILITIES), {}
    for sign in (1, -1):
        cases = [token(new, old, sign) for new, old in itertools.product(logprobs, repeat=2)]
        observed = comparison.candidate.start_observing([(case, None) for case in cases])
        expected = comparison.reference.start_expecting(cases)()
        answers = zip(cases, observed(), expected, strict=True)
        outcomes = [comparison.judged(Outcome(case, None, ours, theirs)) for case, ours, theirs in answers]
        codes = [-1 if outcome.gap else _CODES.get(outcome.judgment.kind, 3) for outcome in outcomes]
        cells[sign] = np.reshape(codes, (len(logprobs), -1))
    return DisagreementMap(_PROBABILITIES, cells, cases[0].options)
