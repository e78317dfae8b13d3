"""Where settings that fit on whole steps still give another gradient: in a part of a step, or token by token."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from parity_harness.jobs.pairs import Pair
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case, Totals
from parity_harness.model.interface import Interface
from parity_harness.model.result import Finding
from parity_harness.search.sweep import Sweeper
from parity_harness.trainers.by_role import ByRole

# By how many rows the step exceeds what equal micro-batches would hold.
CUTS = {0: "In a step of several micro-batches", 3: "If micro-batches differ in their rows"}


def further_differences(roles: ByRole, pair_for: Callable[[ByRole], Pair]) -> Iterator[Finding]:
    """`pair_for` binds the two sides anew, at the settings that were found."""
    if roles.has_totals:
        pair = pair_for(replace(roles, in_parts=True))
        for more_rows, when in CUTS.items():
            cases = [as_part(pair.pairing.shared, case, more_rows) for case in _ordinary_cases(pair)]
            if found := _first_difference(pair, cases, when):
                yield found
                break
    advantages = [side.by_role.get("advantage") for side in (roles.source, roles.destination)]
    if all(field and len(field.axes) > 1 for field in advantages):
        pair = pair_for(replace(roles, token_advantages=True))
        if found := _first_difference(pair, _ordinary_cases(pair), "If advantages vary within a row"):
            yield found


def as_part(interface: Interface, case: Case, more_rows: int) -> Case:
    """Return the case as one of 6 micro-batches, on 2 ranks. The others hold more tokens than it does."""
    active = interface.active(case)
    return replace(case, totals=Totals(8 * int(active.sum()), 6 * len(active) + more_rows, ranks=2, micro_batches=3))


def _ordinary_cases(pair: Pair) -> list[Case]:
    problem = pair.comparison.problem
    cases = (problem.ordinary_part(case) or case for case in problem.seeded_cases(0, ["float64"]))
    return list(filter(problem.is_ordinary, cases))


def _first_difference(pair: Pair, cases: Sequence[Case], when: str) -> Finding | None:
    tally, shared = pair.new_tally(), pair.pairing.shared
    list(Sweeper(pair.comparison, tally).run(cases))
    cuts = {_is_even(shared, case) for case in cases}

    def concerns(failure: Outcome) -> bool:
        return "gradient" in failure.judgment.parts and _is_even(shared, failure.case) in cuts

    found = next(iter(replace(pair.explainer(tally), concerns=concerns).findings()), None)
    return found and replace(found, message=f"{when}, {found.message[0].lower()}{found.message[1:]}")


def _is_even(interface: Interface, case: Case) -> bool:
    """Tell whether every micro-batch of the step may hold as many rows as this one."""
    totals = case.totals
    return totals is None or totals.sequences == len(interface.active(case)) * totals.ranks * totals.micro_batches
