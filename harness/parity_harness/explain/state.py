"""Finds a short run of earlier calls after which a freshly loaded adapter fails a case."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity_harness.case import Case
from parity_harness.comparison import Comparison, Outcome
from parity_harness.dtypes import round_to
from parity_harness.interface import Interface

_REPEATS = (1, 8, 64, 512, 4096)


@dataclass(frozen=True)
class History:
    """The calls that come before a case, `repeats` times over."""

    before: Callable[[Case], Sequence[Case]] = lambda _: ()
    repeats: int = 1


def on_fresh_adapter(comparison: Comparison, history: History, case: Case, check: str) -> Outcome:
    with comparison.candidate.fresh() as candidate:
        candidate.start_observing([(earlier, "") for earlier in history.before(case)] * history.repeats)
        return replace(comparison, candidate=candidate).evaluate(case, check)


def find_history(comparison: Comparison, failure: Outcome, first: Case) -> tuple[History, Outcome] | None:
    for history in _histories(comparison.target.interface, first, comparison.rules.dtypes):
        outcome = on_fresh_adapter(comparison, history, failure.case, failure.check)
        if outcome.status == "fail":
            return history, outcome
    return None


def _histories(interface: Interface, first: Case, dtypes: Sequence[str]) -> Iterator[History]:
    def other_options(case: Case) -> list[Case]:
        now = {**interface.defaults, **case.options}
        floats = [option for option in interface.options if option.kind == "float"]
        changed = {option.name: now[option.name] / 2 or 0.5 for option in floats}
        return [
            replace(
                case, options=case.options | {o.name: changed[o.name] for o in floats if not o.problem(changed[o.name])}
            )
        ]

    def other_values(case: Case) -> list[Case]:
        arrays = dict(case.arrays)
        for field in interface.present(case):
            if field.is_float:
                arrays[field.name] = round_to(arrays[field.name] * (2 if field.role == "trainer" else 1.5), case.dtype)
        return [replace(case, arrays=arrays)]

    def other_mask(case: Case) -> list[Case]:
        masks = {f.name: np.logical_not(case.arrays[f.name]) for f in interface.present(case) if f.role == "mask"}
        return [replace(case, arrays=case.arrays | masks)]

    def other_dtypes(case: Case) -> list[Case]:
        return [replace(case, dtype=dtype) for dtype in reversed(dtypes) if dtype != case.dtype]

    yield from map(History, (other_options, other_values, other_mask, other_dtypes, lambda _: [first]))
    yield from (History(lambda case: [case], repeats) for repeats in _REPEATS)
