"""Groups a sweep's failures by cause, and makes one finding of each group."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from parity_harness.case import Case, Note
from parity_harness.comparison import Comparison, Outcome
from parity_harness.contract.model import INVARIANCES
from parity_harness.explain import wording
from parity_harness.explain.causes import STATE, find_cause, find_region
from parity_harness.explain.evidence import Evidence
from parity_harness.explain.shrink import Shrinker
from parity_harness.explain.state import History, find_history, on_fresh_adapter
from parity_harness.origin import Origin
from parity_harness.result import Cause, Example, Finding
from parity_harness.stored import Answer, Counterexample
from parity_harness.sweep import Tally

_GROUPS: tuple[tuple[str, ...], ...] = (("raises", "shape"), ("edits",), ("off_graph",), ("value", "gradient", "both"))
_RANK = {"float32": 0, "float64": 1}  # the trainer's own dtype makes the best example
_SAMPLE, _ROUNDS, _STATE_BUDGET, _LONG = 10, 3, 40, 300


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
            new = {_identity(finding): finding for finding in reversed(list(self._explain(failures)))}
            for key, finding in reversed(new.items()):
                count = sum(self.tally.failed[check, kind] for kind in kinds) if len(new) == 1 else 0
                found.setdefault(key, replace(finding, message=finding.message + self._share(count, check) + "."))
        return list(found.values())

    def crash(self, note: Note, outcome: Outcome | None) -> Finding:
        """Return the finding for something that leaves the numbers right, and would stop the trainer."""
        counterexample = self._counterexample(outcome, History()) if outcome else None
        return Finding("trainer_call", note.message, counterexample=counterexample)

    def _explain(self, failures: Sequence[Outcome]) -> Iterator[Finding]:
        for _ in range(_ROUNDS):
            sample = self._sample(failures)
            if not sample:
                return
            first = sample[0]
            if on_fresh_adapter(self.comparison, History(), first.case, first.check).status != "fail":
                yield self._state(first)
                return
            smallest = self._shrink(first, History(), fresh=False)
            confirmed = on_fresh_adapter(self.comparison, History(), smallest.case, smallest.check)
            smallest = confirmed if confirmed.status == "fail" else first
            evidence = Evidence(self.comparison, smallest, sample[1:], self._matches(), self.tally.cast_down)
            if cause := STATE if self._is_unsteady(smallest) else find_cause(evidence):
                yield self._finding(smallest, cause, find_region(evidence), History())
                failures = [outcome for outcome in failures if self._lacks_what_it_needs(outcome.case, smallest.case)]
                continue
            # What still fails without the options and inputs that the smallest case needs has another cause.
            stripped = [self._stripped(outcome, smallest.case) for outcome in sample]
            own = [outcome for outcome, rest in zip(sample[1:], stripped[1:], strict=True) if rest is None]
            evidence = replace(evidence, failures=own)
            cause = find_cause(evidence) if len(own) < len(sample) - 1 else self._cause_in_plain(evidence)
            yield self._finding(smallest, cause, find_region(evidence), History())
            failures = [rest for rest in stripped if rest is not None]

    def _sample(self, failures: Sequence[Outcome]) -> list[Outcome]:
        """Return the smallest failure of the commonest kind, then a spread of others, each confirmed."""
        if not failures:
            return []
        commonest = Counter(outcome.judgment.kind for outcome in failures).most_common(1)[0][0]
        ranked = sorted(failures, key=lambda o: (_RANK.get(o.case.dtype, 2), o.judgment.kind != commonest, o.case.size))
        smallest = next((seen for o in ranked if (seen := self.comparison.examine(o)).status == "fail"), None)
        if smallest is None:  # a second look needs a second call, which an adapter with state may answer differently
            return ranked[:1]
        # Packed cases hide their sequences, and steered ones sit on the adapter's own thresholds: both blur a test.
        plain = [o for o in failures if o.case.regime not in ("packed", "steered")] or failures
        precise = [o for o in plain if o.case.dtype in _RANK] or plain
        short = [o for o in precise if o.case.size <= 40 * max(smallest.case.size, 8)]
        spread = [short[at] for at in np.unique(np.linspace(0, len(short) - 1, _SAMPLE).astype(int))] if short else []
        others = [self._sharpest(outcome) for outcome in spread]
        return [smallest, *(o for o in others if o.status == "fail" and o.check == smallest.check)]

    def _sharpest(self, outcome: Outcome) -> Outcome:
        """Confirm a failure, in float64 if it shows there, where a wrong cause has the least room to fit."""
        comparison = self.comparison
        if comparison.live and outcome.case.dtype != "float64" and "float64" in comparison.rules.dtypes:
            precise = comparison.evaluate(replace(outcome.case, dtype="float64"), outcome.check)
            if precise.status == "fail":
                return precise
        return comparison.examine(outcome)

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

    def _lacks_what_it_needs(self, case: Case, smallest: Case) -> bool:
        """Tell whether `case` has none of the options or optional inputs without which the smallest case passes."""
        if self.comparison.live is None:
            return False
        if smallest.options.keys() - set(self.pinned):
            return not case.options.keys() - set(self.pinned)
        return bool(smallest.arrays.keys() - case.arrays.keys())

    def _stripped(self, outcome: Outcome, like: Case | None) -> Outcome | None:
        """Drop the optional parts that `like` has, or all of them. Return the outcome if it fails even so."""
        case, interface = outcome.case, self.comparison.target.interface
        like = like or case
        needed = {*self.pinned, *(option.name for option in interface.options if option.required)}
        options = like.options.keys() - needed
        fields = {field.name for field in interface.present(like) if field.optional}
        if self.comparison.live is None or not (options or fields):
            return None
        rest = replace(
            case,
            arrays={name: array for name, array in case.arrays.items() if name not in fields},
            options={name: value for name, value in case.options.items() if name not in options},
        )
        result = self.comparison.evaluate(rest, outcome.check)
        return result if result.status == "fail" and result.check == outcome.check else None

    def _cause_in_plain(self, evidence: Evidence) -> Cause | None:
        """A second fault that needs an option or an optional input can hide the first. Look where it cannot act."""
        if self._stripped(evidence.smallest, None) is not None or evidence.smallest.case.options.keys() - {
            *self.pinned
        }:
            return None
        plain = [rest for outcome in evidence.failures if (rest := self._stripped(outcome, None))]
        if len(plain) < _SAMPLE // 2:
            return None
        cause = find_cause(replace(evidence, failures=plain, matches=[]))
        if cause is None or cause.kind not in ("detach", "clamp", "mask", "default"):
            return None
        return replace(cause, text=f"{cause.text} (at the default options; with others, more differs)")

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


def _way(outcome: Outcome) -> tuple[str, str | None, str]:
    return outcome.check, outcome.judgment.kind, (outcome.observed.error or "").partition(":")[0][:20]


def _identity(finding: Finding) -> object:
    """Return what two findings share if they are one: the cause, and with no cause, the kind of failure."""
    if finding.cause is None:
        return bool(finding.example and finding.example.observed.error)
    return finding.cause.text if finding.cause.kind in ("option", "factor", "term") else finding.cause.kind
