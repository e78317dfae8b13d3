"""Groups a sweep's failures by cause, and makes one finding of each group."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from parity_harness.case import Case, Note
from parity_harness.comparison import Comparison, Outcome
from parity_harness.contract.model import INVARIANCES
from parity_harness.explain import wording
from parity_harness.explain.causes import STATE, find_cause, find_region
from parity_harness.explain.evidence import Evidence
from parity_harness.explain.samples import SAMPLE_SIZE, Sampler
from parity_harness.explain.shrink import Shrinker
from parity_harness.explain.state import History, find_history, on_fresh_adapter
from parity_harness.origin import Origin
from parity_harness.result import Cause, Example, Finding
from parity_harness.stored import Answer, Counterexample
from parity_harness.tally import Tally

_GROUPS: tuple[tuple[str, ...], ...] = (("raises", "shape"), ("edits",), ("off_graph",), ("value", "gradient", "both"))
_ROUNDS, _STATE_BUDGET, _LONG = 3, 40, 300


@dataclass(frozen=True)
class Explainer:
    comparison: Comparison
    tally: Tally
    origin: Origin
    pinned: Collection[str]

    def findings(self) -> list[Finding]:
        """An invariance that breaks beside a fault of accuracy is most often that fault again, so it is left out."""
        accuracy = [outcome for outcome in self.tally.failures if not outcome.check]
        broken = [check for check in INVARIANCES if any(outcome.check == check for outcome in self.tally.failures)]
        groups = [("", kinds) for kinds in _GROUPS]
        if broken and all(outcome.case.packed for outcome in accuracy):
            groups = [(broken[0], tuple(kind for kinds in _GROUPS for kind in kinds))]
        found: dict[object, Finding] = {}
        for check, kinds in groups:
            failures = [o for o in self.tally.failures if o.check == check and o.judgment.kind in kinds]
            new: dict[object, Finding] = {}
            for finding in self._explain(failures):
                new.setdefault(_identity(finding), finding)
            count = sum(n for (failed, kind, _), n in self.tally.failed.items() if failed == check and kind in kinds)
            share = self._share(count, check) if len(new) == 1 else ""
            for key, finding in new.items():
                found.setdefault(key, replace(finding, message=f"{finding.message}{share}."))
        return list(found.values())

    def crash(self, note: Note, outcome: Outcome | None) -> Finding:
        """Return the finding for something that leaves the numbers right, and would stop the trainer."""
        counterexample = self._counterexample(outcome, History()) if outcome else None
        return Finding("trainer_call", note.message, counterexample=counterexample)

    def _explain(self, failures: Sequence[Outcome]) -> Iterator[Finding]:
        sampler = Sampler(self.comparison, self.pinned)
        for number in range(_ROUNDS):
            if not (sample := sampler.sample(failures, certain=number == 0)):
                return
            first, *others = sample
            if on_fresh_adapter(self.comparison, History(), first.case, first.check).status != "fail":
                yield self._state(first)
                return
            smallest = self._shrink(first, History(), fresh=False)
            confirmed = on_fresh_adapter(self.comparison, History(), smallest.case, smallest.check)
            smallest = confirmed if confirmed.status == "fail" else first
            evidence = Evidence(self.comparison, smallest, others, self._matches(), self.tally.cast_down)
            if cause := STATE if self._is_unsteady(smallest) else find_cause(evidence):
                failures = sampler.beyond_reach(failures, smallest.case)
            elif needs := sampler.extras(smallest.case):  # what still fails without those has another cause
                rests = [sampler.without(outcome, needs) for outcome in others]
                failures = list(filter(None, rests))
                evidence = replace(evidence, failures=[o for o, rest in zip(others, rests, strict=True) if not rest])
                cause = find_cause(evidence) if failures else None
            else:
                failures, cause = [], _cause_in_plain(sampler, evidence)
            yield self._finding(smallest, cause, find_region(evidence), History())

    def _shrink(self, start: Outcome, history: History, *, fresh: bool) -> Outcome:
        comparison = self.comparison
        if comparison.live is None:
            return start

        def still_fails(case: Case) -> Outcome | None:
            if fresh:
                outcome = on_fresh_adapter(comparison, history, case, start.check)
            else:
                outcome = comparison.evaluate(case, start.check)
            # In a long sum, which of value and gradient shows a fault is a matter of precision.
            alike = case.size > _LONG and outcome.judgment.is_numeric and start.judgment.is_numeric
            return outcome if outcome.status == "fail" and (alike or _way(outcome) == _way(start)) else None

        shrinker = Shrinker(comparison.target.interface, start, still_fails, self.pinned)
        shrinker.budget = _STATE_BUDGET if fresh else shrinker.budget
        return shrinker.shrink(comparison.rules.dtypes)

    def _is_unsteady(self, outcome: Outcome) -> bool:
        """Tell whether a case that a fresh adapter fails gives another answer on a later call."""
        if self.comparison.evaluate(outcome.case, outcome.check).status == "match":
            return True
        return outcome.judgment.is_numeric and self.comparison.evaluate(outcome.case, "repeat").status == "fail"

    def _state(self, failure: Outcome) -> Finding:
        found = find_history(self.comparison, failure, self.tally.first_case or failure.case)
        if found is None:
            finding = self._finding(failure, STATE, "", History())
            message = f"{finding.message}, late in the sweep; no short run of calls makes a fresh adapter do so"
            return replace(
                finding, judgment=wording.judgment(failure, invariance=True), message=message, counterexample=None
            )
        history, outcome = found
        smallest = self._shrink(outcome, history, fresh=True) if history.repeats <= 64 else outcome
        finding = self._finding(smallest, STATE, "", history)
        calls = len(history.before(smallest.case)) * history.repeats
        message = f"A fresh adapter is right, and after {calls:,} earlier call{'s' * (calls > 1)} it is not"
        return replace(finding, judgment=wording.judgment(smallest, invariance=True), message=message)

    def _finding(self, outcome: Outcome, cause: Cause | None, region: str, history: History) -> Finding:
        exact = self.comparison.rules.is_bitwise(outcome.case.dtype)
        expected = self.comparison.reference.native(outcome.case) if exact else outcome.expectation.observation
        return Finding(
            judgment=wording.judgment(outcome, invariance=cause is STATE),
            message=wording.message(outcome, self.comparison.target),
            cause=cause,
            region=region if cause is None or cause.kind == "term" else "",
            example=Example(outcome.case, outcome.check, outcome.canonical or expected, outcome.observed),
            counterexample=self._counterexample(outcome, history),
        )

    def _counterexample(self, outcome: Outcome, history: History) -> Counterexample:
        comparison, case = self.comparison, outcome.case
        reference = comparison.reference
        expectation = reference.refine(case, reference.expect(case))
        answer = Answer(case, expectation, reference.native(case), (outcome.check,) if outcome.check else ())
        return Counterexample(
            origin=self.origin,
            interface=comparison.target.interface,
            rules=comparison.rules,
            answer=answer,
            check=outcome.check,
            before=tuple(history.before(case)),
            repeats=history.repeats,
            narrows=reference.narrows(replace(case, dtype="float64")),
        )

    def _matches(self) -> list[Outcome]:
        """A match that was found bit for bit has no allowance yet, and a prediction needs one."""
        spread, expect = self.tally.matches, self.comparison.reference.expect
        return [o if o.expectation.value_scale is not None else replace(o, expectation=expect(o.case)) for o in spread]

    def _share(self, count: int, check: str) -> str:
        counts = [self.tally.invariances[check]] if check else self.tally.regimes.values()
        total = sum(item.run for item in counts)
        return f", in {count:,} of {total:,} cases" if count and total > 1 else ""


def _cause_in_plain(sampler: Sampler, evidence: Evidence) -> Cause | None:
    """A second fault that needs an option or an optional input can hide the first. Look where it cannot act."""
    plain = [rest for outcome in evidence.failures if (rest := sampler.without(outcome, sampler.extras(outcome.case)))]
    cause = find_cause(replace(evidence, failures=plain, matches=[])) if len(plain) >= SAMPLE_SIZE // 2 else None
    if cause is None or cause.kind not in ("detach", "clamp", "mask", "default"):
        return None
    return replace(cause, text=f"{cause.text} (at the default options; with others, more differs)")


def _way(outcome: Outcome) -> tuple[str, str | None, str]:
    return outcome.check, outcome.judgment.kind, (outcome.observed.error or "").partition(":")[0][:20]


def _identity(finding: Finding) -> object:
    """Return what two findings share if they are one: the cause, and with no cause, the kind of failure."""
    if finding.cause is None:
        return bool(finding.example and finding.example.observed.error)
    return finding.cause.text if finding.cause.kind in ("option", "factor", "term") else finding.cause.kind
