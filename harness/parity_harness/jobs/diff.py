"""Compares two upstream revisions, on what both have, and at each one's own defaults."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity_harness.comparison import Comparison
from parity_harness.explain.findings import Explainer
from parity_harness.interface import Interface
from parity_harness.jobs.session import Context, Plan, compared
from parity_harness.reference.live import LiveReference
from parity_harness.request import Diff
from parity_harness.result import Diffed, Progress
from parity_harness.sides.candidate import Candidate
from parity_harness.sides.device import open_device
from parity_harness.sides.server import Load
from parity_harness.steering.cases import Steering
from parity_harness.sweep import Sweeper, Tally
from parity_harness.targets import target_for
from parity_harness.targets.base import Takes
from parity_stubs.errors import ParityError
from parity_stubs.option import Option

# A change that has shown this often needs no more cases to explain it.
_ENOUGH_FAILURES = 40


def diff(request: Diff, context: Context) -> Diffed:
    before, after, sweep = request.before, request.after, request.sweep
    target = target_for(shared_interface(before.interface, after.interface))
    with Candidate(context.nursery, Load(after, after.interface, None, sweep.runtime)) as candidate:
        reference = LiveReference(before, open_device(sweep.runtime.device))
        plan = Plan(target, sweep, Takes())
        comparison = Comparison(target, plan.rules, reference, candidate)
        sweeper = Sweeper(comparison, (), same_first=True)
        steering = Steering(target, plan.rules, reference, candidate.trace, plan.fit)
        tally, done = sweeper.tally, 0
        for size in sweeper.run(itertools.chain(plan.cases(), steering.cases(plan.samples()))):
            done += size
            context.report(Progress(f"Compared {done:,} cases"))
            if request.stop_early and tally.probes and len(tally.failures) >= _ENOUGH_FAILURES:
                break
        if not tally.regimes:
            raise ParityError(f"No case could be compared: {before.origin.revision} gave no finite answer.")
        findings = Explainer(comparison, tally, before.origin, sweep.fixed.keys()).findings()
        theirs, ours = tally.metrics
        return Diffed(
            compared(comparison, tally, before.origin, sweep.runtime, findings, reference.hashes),
            metrics_added=tuple(sorted(ours - theirs)),
            metrics_removed=tuple(sorted(theirs - ours)),
            metrics_changed=tuple(sorted(note.subject for note, _ in tally.notes.values() if note.kind == "metric")),
            hazards_changed=tuple(_changed_hazards(tally)),
        )


def shared_interface(before: Interface, after: Interface) -> Interface:
    """Return what both have, within the bounds of both, and whatever either side cannot run without."""
    names = {field.name for field in before.fields} & {field.name for field in after.fields}
    required = {field.name for field in (*before.fields, *after.fields) if not field.optional}
    fields = {
        field.name: replace(field, optional=field.name not in required)
        for field in (*before.fields, *after.fields)
        if field.name in names | required
    }
    theirs = {option.name: option for option in after.options}
    options = [_within_both(option, theirs[option.name]) for option in before.options if option.name in theirs]
    return replace(before, fields=tuple(fields.values()), options=tuple(options))


def _within_both(first: Option, second: Option) -> Option:
    limits: dict[str, Any] = {}
    for bound, tighter in (("ge", max), ("gt", max), ("le", min), ("lt", min)):
        given = [limit for option in (first, second) if (limit := getattr(option, bound)) is not None]
        limits[bound] = tighter(given) if given else None
    choices = tuple(choice for choice in first.choices if choice in second.choices)
    usable = first.kind == second.kind and (first.kind != "choice" or choices)
    required = first.required or second.required
    return replace(first, kind=first.kind if usable else "other", choices=choices, required=required, **limits)


def _changed_hazards(tally: Tally) -> Iterator[str]:
    for outcome in tally.probes:
        was, now = outcome.hazard, outcome.observed.trouble or ""
        if was.partition(":")[0] != now.partition(":")[0]:
            yield f"on {outcome.case.probe}: before, it {was or 'stays finite'}; after, it {now or 'stays finite'}"
