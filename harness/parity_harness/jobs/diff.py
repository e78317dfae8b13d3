"""Compares two upstream revisions, on what both have, and at each one's own defaults."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity_harness.case import Case
from parity_harness.comparison import Comparison
from parity_harness.explain import wording
from parity_harness.explain.findings import Explainer
from parity_harness.interface import Interface
from parity_harness.jobs.session import Context, Plan, compared
from parity_harness.reference.live import LiveReference
from parity_harness.request import Diff
from parity_harness.result import Diffed, Finding, Progress
from parity_harness.sides.candidate import Candidate
from parity_harness.sides.device import open_device
from parity_harness.sides.server import Load
from parity_harness.steering.cases import Steering
from parity_harness.sweep import Sweeper
from parity_harness.tally import Tally
from parity_harness.targets import target_for
from parity_harness.targets.base import Takes, Target
from parity_stubs.errors import ParityError
from parity_stubs.option import Option

# A change that has shown this often needs no more cases to explain it.
_ENOUGH_FAILURES = 40
_SHORT = 300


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
        # In a list of changes, other options or defaults say more than the search for a cause, and cost nothing.
        explain = not request.stop_early or before.interface.options == after.interface.options

        def undecided(case: Case) -> bool:
            """The first seed and the fixed cases, which hold the hazard probes, are always run."""
            enough = _ENOUGH_FAILURES if explain else 1
            return not (request.stop_early and case.seed and len(tally.failures) >= enough)

        cases = itertools.chain(plan.cases(), steering.cases(plan.samples()))
        for size in sweeper.run(itertools.takewhile(undecided, cases)):
            done += size
            context.report(Progress(f"Compared {done:,} cases"))
        if not tally.regimes:
            raise ParityError(f"No case could be compared: {before.origin.revision} gave no finite answer.")
        findings = Explainer(comparison, tally, before.origin, sweep.fixed.keys()).findings() if explain else []
        findings = findings or _unexplained(tally, target)
        theirs, ours = tally.metrics
        result = compared(comparison, tally, before.origin, sweep.runtime, findings, reference.hashes)
        return Diffed(
            replace(result, warnings=tuple(_changed_form(tally))),
            metrics_added=tuple(sorted(ours - theirs)),
            metrics_removed=tuple(sorted(theirs - ours)),
            metrics_changed=tuple(sorted(note.subject for note, _ in tally.notes.values() if note.kind == "metric")),
            hazards_changed=tuple(_changed_hazards(comparison, plan, tally)),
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
    old, new = ({option.name: option for option in side.options} for side in (before, after))
    options = [
        _within_both(old[name], new[name]) if name in old and name in new else option
        for name, option in (old | new).items()
        if (name in old and name in new) or option.required
    ]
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


def _unexplained(tally: Tally, target: Target) -> list[Finding]:
    """Return a finding for the commonest kind of failure, if there is any."""
    kinds = Counter(outcome.judgment.kind for outcome in tally.failures)
    typical = sorted(tally.failures, key=lambda outcome: -kinds[outcome.judgment.kind])[:1]
    return [Finding(wording.judgment(one, invariance=False), f"{wording.message(one, target)}.") for one in typical]


def _changed_form(tally: Tally) -> Iterator[str]:
    for note, outcome in tally.notes.values():
        if note.subject == "form":
            yield f"{outcome.expectation.observation.form} -> {outcome.observed.form}"


def _changed_hazards(comparison: Comparison, plan: Plan, tally: Tally) -> Iterator[str]:
    """Yield one line for each way in which finiteness changed, with the probes or the cases that show it."""
    seen = [(outcome.case.probe, outcome.hazard, outcome.observed.trouble or "") for outcome in tally.probes]
    places: dict[tuple[str, ...], dict[str, None]] = {}
    for place, *troubles in (*seen, *_mended(comparison, plan, tally)):
        was, now = (trouble.partition(":")[0] for trouble in troubles)
        if was != now:
            places.setdefault((was, now), {})[place] = None
    for (was, now), where in places.items():
        yield f"{_brief(was)} -> {_brief(now)} (given {'; '.join(where)})"


def _brief(trouble: str) -> str:
    return (
        trouble.removeprefix("gives ").replace("a gradient that is NaN or infinite", "no finite gradient") or "finite"
    )


def _mended(comparison: Comparison, plan: Plan, tally: Tally) -> Iterator[tuple[str, str, str]]:
    """The sweep sets aside the ordinary cases that A cannot answer. That B can is a change too."""
    if tally.set_aside["hazard"] <= len(tally.probes):
        return
    first_seed = replace(plan, sweep=replace(plan.sweep, seeds=1))
    for case in (case for case in first_seed.cases() if case.dtype == "float64" and case.size <= _SHORT):
        if (was := comparison.reference.native(case).trouble) and not comparison.candidate.observe(case).trouble:
            mask = plan.target.interface.array(case, "mask")
            has_empty_row = mask is not None and not mask.any(axis=-1).all()
            yield "a row with no active token" if has_empty_row else f"a case of the regime {case.regime}", was, ""
