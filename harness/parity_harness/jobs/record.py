"""Records upstream's answers to the sweep, with everything settled that would later need live code."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from parity_harness.case import Case, Observation
from parity_harness.comparison import SETTLING_ROUNDS
from parity_harness.dtypes import grid
from parity_harness.jobs.session import Context, Plan, versions
from parity_harness.judge import bounds, judge
from parity_harness.reference.live import LiveReference
from parity_harness.request import Probe, Record
from parity_harness.result import Progress
from parity_harness.rules import Rules
from parity_harness.sides.device import open_device
from parity_harness.steering.cases import Steering
from parity_harness.stored import Answer, Recording
from parity_harness.targets.base import Takes
from parity_stubs.errors import ParityError


def record(request: Record, context: Context) -> Recording:
    upstream = request.upstream
    reference = LiveReference(upstream, open_device(request.sweep.runtime.device))
    plan = Plan(reference.side.target, request.sweep, Takes())
    steered = Steering(plan.target, plan.rules, reference).cases(plan.samples())
    answers: list[Answer] = []
    for case in itertools.chain(plan.cases(), steered):
        answers += _answer(reference, plan.rules, case) if not case.packed else []
        if len(answers) % 50 == 0:
            context.report(Progress(f"Recorded {len(answers):,} cases"))
    if all(answer.case.probe for answer in answers):
        raise ParityError("Upstream gave a finite answer to no case, so there is nothing to record.")
    return Recording(
        origin=upstream.origin,
        interface=upstream.interface,
        seeds=request.sweep.seeds,
        dtypes=plan.rules.dtypes,
        hashes=reference.hashes,
        versions=versions(),
        narrows=any(reference.narrows(replace(case, dtype="float64")) for case in plan.samples()),
        answers=tuple(answers),
    )


def probe(request: Probe, context: Context) -> None:
    """Raise unless upstream's function gives a finite answer to some ordinary case."""
    reference = LiveReference(request.upstream, open_device("cpu"))
    troubles = [
        reference.native(case).trouble
        for case in itertools.islice(reference.side.target.seeded_cases(0, ["float32"]), 9)
    ]
    if all(troubles):
        raise ParityError(f"upstream {troubles[-1]}")


def _answer(reference: LiveReference, rules: Rules, drawn: Case) -> Iterator[Answer]:
    case = drawn if drawn.probe else _settled(reference, rules, drawn)
    if case is None:
        return
    expectation, native = reference.expect(case), reference.native(case)
    # An adapter that casts down must find a float64 case finite in float32 too.
    narrow = reference.native(replace(case, dtype="float32")) if case.dtype == "float64" else native
    if expectation.observation.trouble or native.trouble or narrow.trouble:
        yield from [Answer(case, expectation, native)] if case.probe else []
        return
    expectation = reference.refine(case, expectation)
    target = reference.side.target
    assert native.value is not None
    ignored = target.ignored(case, native.value)

    def keeps(invariance: str) -> bool:
        limits = bounds(rules.pair(case.dtype, invariance), case.dtype, expectation, (native, native))
        return judge(replace(reference.native(case, invariance), edited=()), limits, ignored).kind is None

    kept = tuple(filter(keeps, target.invariances)) if case.test_invariances else ()
    own = Observation(native.value, native.gradient, edited=native.edited)
    yield Answer(case, expectation, None if case.dtype == "float64" and not native.edited else own, kept)


def _settled(reference: LiveReference, rules: Rules, case: Case) -> Case | None:
    settled: Case | None = case
    for _ in range(SETTLING_ROUNDS):
        if settled is None:
            break
        near = reference.edges(settled, rules.edge_eps, grid(case.dtype))
        if not near.any():
            return settled
        settled = reference.side.target.interface.without_tokens(settled, near)
    return None
