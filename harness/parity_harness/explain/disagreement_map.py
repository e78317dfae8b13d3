"""Maps where the sides disagree, over the trainer's and the sampler's probability of a single token."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from parity_harness.case import Case
from parity_harness.comparison import Comparison
from parity_harness.result import DisagreementMap

# A tail on a log scale, then even steps that no difference of two round thresholds falls on.
_PROBABILITIES = (1e-16, 1e-12, 1e-9, 1e-6, 1e-4, 1e-2, *((np.arange(23) + 0.5) / 23).tolist())
_CODES = {None: 0, "value": 1, "gradient": 2, "off_graph": 2}


def draw_map(comparison: Comparison, like: Case | None) -> DisagreementMap | None:
    """Use the options and the optional inputs of `like`, so that the map shows that case's fault."""
    target, roles = comparison.target, comparison.target.interface.by_role
    if comparison.live is None or not {"sampler", "advantage"} <= roles.keys():
        return None
    logprobs, cells = np.log(_PROBABILITIES), {}
    for sign in (1, -1):
        cases = []
        for trainer, sampler in itertools.product(logprobs, repeat=2):
            values = {"trainer": trainer, "sampler": sampler, "advantage": float(sign)}
            case = target.token_case({roles[r].name: np.array([v]) for r, v in values.items()}, "float32", "map")
            kept = [f.name for f in target.interface.fields if not f.optional or (like and f.name in like.arrays)]
            options = {**case.options, **(like.options if like else {})}
            cases.append(replace(case, arrays={name: case.arrays[name] for name in kept}, options=options))
        collect = comparison.candidate.start_observing([(case, "") for case in cases])
        expectations = [comparison.reference.expect(case) for case in cases]
        outcomes = [
            comparison.glance(case, "", observed, expected)
            for case, observed, expected in zip(cases, collect(), expectations, strict=True)
        ]
        codes = [_CODES.get(o.judgment.kind, 3) if o.status in ("match", "fail") else -1 for o in outcomes]
        cells[sign] = np.reshape(codes, (len(logprobs), -1))
    return DisagreementMap(_PROBABILITIES, cells, cases[0].options)
