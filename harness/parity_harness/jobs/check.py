"""Checks an adapter against live upstream, or against a recording of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from parity_harness.case import Case
from parity_harness.comparison import Comparison
from parity_harness.explain.disagreement_map import draw_map
from parity_harness.explain.findings import Explainer
from parity_harness.jobs.session import Context, Plan, compared
from parity_harness.reference.live import LiveReference
from parity_harness.reference.recorded import RecordedReference
from parity_harness.request import Check, Live
from parity_harness.result import Compared, Finding, Progress
from parity_harness.sides.candidate import Candidate
from parity_harness.sides.device import open_device
from parity_harness.sides.server import Load
from parity_harness.steering.cases import Steering
from parity_harness.stored import Answer, Recording
from parity_harness.sweep import Sweeper
from parity_harness.tally import Tally
from parity_harness.targets import target_for
from parity_stubs.errors import ParityError

# Past this share of cases that upstream itself could not decide, a pass says so.
_MANY_SET_ASIDE = 0.25
# With this many hazards for each case that was compared, those that remain are the empty ones, and prove nothing.
_HOPELESS = 9
_OVER_WAIVED = 3
_LAYOUTS = ("padding", "chunking", "strided")


class Checker:
    """One adapter, loaded and ready to be swept. An audit makes many of these on one reference."""

    def __init__(self, request: Check, candidate: Candidate, reference: LiveReference | None = None) -> None:
        source, sweep = request.reference, request.sweep
        self.request, self.target = request, target_for(source.interface)
        self.steering: Steering | None = None
        if isinstance(source, Live):
            reference = reference or LiveReference(source, open_device(sweep.runtime.device))
        self.plan = Plan(self.target, sweep, candidate.loaded.takes)
        rules, invariances = self.plan.rules, self.target.invariances
        for option in source.interface.options:
            if option.required and option.name in self.plan.takes.ignores - sweep.fixed.keys():
                raise ParityError(f"Upstream has no default for {option.name}. Add --set {option.name}=VALUE.")
        if reference:
            self.steering = Steering(self.target, rules, reference, candidate.trace, self.plan.fit)
            self.comparison = Comparison(self.target, rules, reference, candidate, sweep.waivers)
        else:
            assert isinstance(source, Recording)
            recorded = RecordedReference(self._answers(source), source.narrows)
            self.comparison = Comparison(self.target, rules, recorded, candidate, sweep.waivers)
            kept = [answer.keeps for answer in source.answers if answer.case.test_invariances]
            self.comparison.upstream_breaks.update(
                {name: {"value", "gradient"} for name in invariances if not all(name in keeps for keeps in kept)}
            )
            skipped = [
                name for name in invariances if self._needs_live(name) or name in self.comparison.upstream_breaks
            ]
            invariances = tuple(name for name in invariances if name not in skipped)
        self.sweeper = Sweeper(self.comparison, invariances)

    def cases(self) -> Iterator[Case]:
        reference = self.comparison.reference
        if isinstance(reference, RecordedReference):
            return iter(reference.answers)
        return itertools.chain(self.plan.cases(), self.steered())

    def steered(self) -> Iterable[Case]:
        return self.steering.cases(self.plan.samples()) if self.steering else ()

    def result(self) -> Compared:
        request, tally, source = self.request, self.sweeper.tally, self.request.reference
        run = sum(count.run for count in tally.regimes.values())
        if not run or (not tally.failures and tally.set_aside["hazard"] > _HOPELESS * run):
            why = "; ".join(f"on {what}, upstream {trouble}" for what, trouble in list(tally.hazards.items())[:1])
            raise ParityError(
                f"{'Hardly any' if run else 'No'} case could be compared: {why or 'all were waived or set aside'}."
            )
        if not tally.failures and (waived := tally.set_aside["waived"]) > _OVER_WAIVED * run:
            raise ParityError(f"The waivers leave only {run:,} of {run + waived:,} cases to compare. Narrow them.")
        explainer = Explainer(self.comparison, tally, source.origin, request.sweep.fixed.keys())
        findings = [] if request.verdict_only else explainer.findings()
        if tally.failures and not findings:
            findings = [Finding("forward_accuracy", "The adapter does not match upstream.")]
        notes = [*((note, None) for note in self.plan.takes.notes), *tally.notes.values()]
        fatal = request.adapter.arguments.as_trainer is not None
        findings += [explainer.crash(note, seen) for note, seen in notes if fatal and note.kind == "crash"]
        warnings = [note.message for note, _ in notes if not (fatal and note.kind == "crash")]

        live = self.comparison.live
        files = live.hashes if live else source.hashes  # type: ignore[union-attr]
        like = next((finding.example.case for finding in findings if finding.example), None)
        return replace(
            compared(self.comparison, tally, source.origin, request.sweep.runtime, findings, files),
            warnings=(*warnings, *self._warnings(tally)),
            unchecked=tuple(self._unchecked()),
            branches=self.steering.branches() if self.steering else (),
            map=draw_map(self.comparison, like or self.plan.fit(Case({}, {}, "float32", "")))
            if request.draw_map
            else None,
        )

    def _answers(self, recording: Recording) -> Iterator[Answer]:
        """Yield the recorded cases that need nothing which the adapter does not take."""
        rules, sweep, defaults = self.plan.rules, self.request.sweep, recording.interface.defaults
        if missing := set(sweep.dtypes) - set(recording.dtypes):
            raise ParityError(f"The recording has no {missing.pop()} cases. Use a live upstream (--upstream-rev).")
        if any(rules.is_bitwise(dtype) for dtype in rules.dtypes):
            raise ParityError(
                f"The contract {rules.contract} is bitwise, and bits differ between machines, so a recording cannot "
                "serve it. Use a live upstream (--upstream-rev)."
            )
        for answer in recording.answers:
            case, fitted = answer.case, self.plan.fit(answer.case)
            same = fitted is case or (
                fitted.arrays.keys() == case.arrays.keys()
                and {**defaults, **fitted.options} == {**defaults, **case.options}
            )
            if same and case.seed < sweep.seeds and case.dtype in rules.dtypes:
                yield answer if fitted is case else replace(answer, case=fitted)

    def _needs_live(self, invariance: str) -> bool:
        rules = self.plan.rules
        return invariance in _LAYOUTS and any(rules.is_bitwise(dtype, invariance) for dtype in rules.dtypes)

    def _warnings(self, tally: Tally) -> Iterator[str]:
        source = self.request.reference
        traces = self.steering.candidate_traces if self.steering else []
        entry = source.tree.find(self.target.project.module) if isinstance(source, Live) else None
        if entry and any((entry.path, source.interface.function) in trace.functions for trace in traces):
            yield f"The adapter calls upstream's own {source.interface.function}, so that part is compared with itself."
        worse = [
            o.case.probe for o in tally.probes if o.status == "fail" and not o.case.is_finite and o.observed.trouble
        ]
        if worse:
            yield f"Upstream stays finite on {worse[0]}, and the adapter does not. Such a batch would spoil a step."
        if self.comparison.live and not tally.failures:
            cases = ((self.plan.fit(case), text) for case, text in self.target.advisories())
            yield from {text for case, text in cases if self.comparison.evaluate(case).status == "fail"}
        for waiver in self.comparison.waivers:
            if not tally.waived[waiver] and not self.request.verdict_only:
                yield f"The waiver {waiver} no longer matches any difference. Remove it."
        run = sum(count.run for count in tally.regimes.values())
        undecided = tally.set_aside["unclear"] + tally.set_aside["hazard"]
        if undecided > _MANY_SET_ASIDE * (run + undecided) and self.comparison.rules.contract != "rl-kernel":
            yield f"Upstream itself could not decide {undecided:,} of {run + undecided:,} cases, so this check is weak."

    def _unchecked(self) -> Iterator[str]:
        interface, takes, fixed = self.target.interface, self.plan.takes, self.request.sweep.fixed
        yield from takes.unchecked
        if ignored := sorted(takes.ignores - fixed.keys()):
            yield f"{', '.join(ignored)} (not taken by the adapter, so left absent or at the default)"
        if fixed:
            yield f"values other than {', '.join(f'{name} = {value!r}' for name, value in fixed.items())} (fixed)"
        if still := [
            option.name for option in interface.options if option.kind == "other" and option.name not in fixed
        ]:
            yield f"{', '.join(still)} (not a number or a choice; left at the default)"
        yield from interface.unchecked
        for name, parts in self.comparison.upstream_breaks.items():
            if parts:
                which = f"the {min(parts)} under " * (len(parts) == 1 and interface.policy is not None)
                yield f"{which}the invariance {name} (upstream does not keep it either)"
        if self.comparison.candidate.loaded.compiles:
            yield "the code that torch.jit.script or torch.compile would generate (the adapter ran eagerly)"
        if self.comparison.live is None:
            skipped = [f"bitwise {name}" for name in self.target.invariances if self._needs_live(name)]
            steps = ", ".join(
                ["cases steered by the adapter's code", "shrinking", "upstream's own trainer call", *skipped]
            )
            yield f"{steps} (a recording cannot answer new cases; use --upstream-rev)"


def load_of(request: Check) -> Load:
    source = request.reference
    return Load(
        request.adapter, source.interface, source.tree if isinstance(source, Live) else None, request.sweep.runtime
    )


def check(request: Check, context: Context) -> Compared:
    with Candidate(context.nursery, load_of(request)) as candidate:
        checker = Checker(request, candidate)
        sweep_all(checker, context)
        context.report(Progress("Explaining"))
        return checker.result()


def sweep_all(checker: Checker, context: Context) -> None:
    done = 0
    for size in checker.sweeper.run(checker.cases()):
        done += size
        context.report(Progress(f"Checked {done:,} cases"))
        if checker.request.verdict_only and checker.sweeper.tally.failures:
            return
