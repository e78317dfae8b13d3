"""Makes one finding of each topic's breaches, on its smallest case, and one warning of each sort."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity_harness.explain.shrink import Shrinker
from parity_harness.judge.subject import LiveSubject
from parity_harness.model.case import Case
from parity_harness.model.vetted import Breach, Broken
from parity_harness.relations.laws.base import Law, Unfit
from parity_harness.search.plan import Plan

Found = tuple[Law, Case, Breach]

# A law's batch is small to begin with.
_BUDGET = 100


def explain_breaches(subject: LiveSubject, found: Sequence[Found], plan: Plan) -> Iterator[Broken]:
    """A law that has a finding at the user's own options has no warning."""
    groups: dict[tuple[str, str | None], list[Found]] = defaultdict(list)
    for law, case, breach in found:
        key = (law.name, breach.sort or law.trial) if breach.is_warning else (law.topic, None)
        groups[key].append((law, case, breach))
    always = {law.name for law, case, breach in found if not (breach.is_warning or subject.changed_options(case))}
    for (name, sort), alike in groups.items():
        if sort and name in always:
            continue
        needs = _needs(subject, alike, plan)
        law, case, breach = next(iter(needs.values()))
        if law.shrinks and not breach.is_warning:
            case, breach = _shrunk(subject, (law, case, breach), plan.fixed)
        only_with = tuple(dict(options) for options in needs if options)
        yield Broken(law.name, law.trial, breach, case, only_with)


def _needs(subject: LiveSubject, alike: Sequence[Found], plan: Plan) -> dict[tuple[tuple[str, Any], ...], Found]:
    """Return a breach for each least change to the options that brings one about, the fewest changes first."""
    needs: dict[tuple[tuple[str, Any], ...], Found] = {}
    for law, case, breach in sorted(alike, key=lambda item: len(subject.changed_options(item[1]))):
        changed = subject.changed_options(case)
        if any(dict(known).items() <= changed.items() for known in needs):
            continue
        for name in changed if len(changed) > 1 else ():
            plainer = case.with_options({name: subject.usual[name][0]})
            is_accepted = plan.with_fixed(plainer).options == plainer.options
            if is_accepted and (again := _again(subject, law, plainer, breach)):
                case, breach = plainer, again
        options = tuple(subject.changed_options(case).items())
        if not options:
            return {(): (law, case, breach)}
        if not any(dict(known).keys() <= dict(options).keys() for known in needs if _has_a_number(known)):
            needs.setdefault(options, (law, case, breach))
    return needs


def _has_a_number(options: Sequence[tuple[str, Any]]) -> bool:
    return any(isinstance(value, float) for _, value in options)


def _again(subject: LiveSubject, law: Law, case: Case, like: Breach) -> Breach | None:
    try:
        breach = law.test(subject, case)
    except Unfit:
        return None
    return breach if breach and (breach.sort, breach.is_warning) == (like.sort, like.is_warning) else None


def _shrunk(subject: LiveSubject, found: Found, pinned: Collection[str]) -> tuple[Case, Breach]:
    """Shrink with the cheap allowance, and confirm with the full one. Numbers that parity chose stay as they are."""
    law, start, breach = found
    hasty = replace(subject, is_thorough=False)

    def still_fails(case: Case) -> Case | None:
        return case if _again(hasty, law, case, breach) else None

    kept = {*pinned, *subject.changed_options(start), *(o.name for o in subject.interface.options if o.required)}
    smallest = Shrinker(subject.interface, start, still_fails, kept, _BUDGET).shrink(["float32"])
    confirmed = _again(subject, law, smallest, breach)
    return (smallest, confirmed) if confirmed else (start, breach)
