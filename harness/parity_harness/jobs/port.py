"""`port`: finds the settings under which one trainer's function gives another's gradient, and what still differs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from parity_harness.jobs.compare import Check
from parity_harness.jobs.pairs import Pair, Sides, bound_pair, describe_alone
from parity_harness.judge.outcome import Outcome
from parity_harness.model.case import Case, Totals
from parity_harness.model.function import Function
from parity_harness.model.interface import Interface
from parity_harness.model.result import Finding, Ported
from parity_harness.problems.spread import spread_case
from parity_harness.search.distance import Settings, Trial, Trials
from parity_harness.search.plan import needed_changes
from parity_harness.search.settings import SettingsSearch
from parity_harness.search.sweep import Sweeper
from parity_harness.sides.base import Worker
from parity_harness.sides.channel import Stopped
from parity_harness.sides.forked import ForkedSide
from parity_harness.trainers import convention_of
from parity_harness.trainers.by_role import ByRole
from parity_harness.trainers.mapping import given_options, refuse_unknown_options
from parity_stubs.errors import ParityError

# The first batch steers the search. The others are of other widths, and the last lies close to every threshold.
_SHAPES = ((40, 6), (3, 13), (400, 3))
# How often a case that the full check has failed on is handed back to the search.
_ROUNDS = 3
# Of several destinations, how many of the nearest are searched thoroughly.
_SHORTLIST = 2


def port(
    worker: Worker,
    sides: Sides,
) -> Ported:
    """`sides.reference` is the source, and `sides.candidate` the destination."""
    with np.errstate(all="ignore"), ExitStack() as stack:
        return _Port(worker, sides, stack).run()


def nearest_of(
    worker: Worker, sides: Sides, destinations: Sequence[Function], *, thorough: bool = True
) -> tuple[float, Function]:
    """Return the first destination that fits, or else the nearest, with its distance. A misfit in kind is left out."""

    def distance(destination: Function, thorough: bool) -> float:
        with np.errstate(all="ignore"), ExitStack() as stack:
            try:
                search = _Port(worker, replace(sides, candidate=destination), stack).search
                return search.distance(search.nearest(thorough=thorough))
            except Stopped:
                raise
            except ParityError:
                return math.inf

    for is_thorough in (False, True)[: 1 + thorough]:
        ranked = []
        for destination in destinations:
            ranked.append((distance(destination, is_thorough), destination))
            if not ranked[-1][0]:
                return ranked[-1]
        ranked.sort(key=lambda item: item[0])
        destinations = [destination for _, destination in ranked[:_SHORTLIST]]
    return ranked[0]


class _Port:
    """Both processes end with `stack`."""

    def __init__(self, worker: Worker, sides: Sides, stack: ExitStack) -> None:
        assert isinstance(sides.reference, Function)
        self.worker = worker
        self.sides = replace(sides, sweep=replace(sides.sweep, gradient_only=True))
        names = sides.names
        self.source = stack.enter_context(ForkedSide(worker, sides.reference, sides.runtime, names.reference))
        self.destination = stack.enter_context(ForkedSide(worker, sides.candidate, sides.runtime, names.candidate))
        theirs, ours = (self._describe(side) for side in (self.source, self.destination))
        refuse_unknown_options(sides.sweep.given, [theirs, ours], f"Neither {names.reference} nor {names.candidate}")
        self.given, rest = _settings_of(theirs, sides.sweep.given, names.reference)
        fixed, _ = given_options(ours, rest, names.candidate)
        self.roles = ByRole(theirs, ours, names)
        self.search = self._search(fixed)
        if self._reads_only_the_sampler():
            self.roles = replace(self.roles, old_is_sampler=True)
            self.search = self._search(fixed)

    def run(self) -> Ported:
        search = self.search
        for _ in range(_ROUNDS):
            self.worker.show("Searching the settings")
            self._pair(self.roles, {})
            settings = search.nearest(thorough=True)
            fits = not search.distance(settings)
            settings = search.preferred(settings, self._further_trials()) if fits else settings
            check = self._check(settings, fits)
            refuting = [Trial(replace(item.case, dtype="float64")) for item in check.gradient_failures()]
            refuting = sorted(refuting, key=lambda trial: trial.case.size)[:_ROUNDS]
            if not fits or not search.trials.distances(refuting, [settings])[0]:
                break
            search.active += refuting
        self.worker.show("Explaining")
        result = check.result()
        options = self.roles.destination.options
        acting = {item.name for item in options if item.kind != "other" and search.matters(settings, item)}
        error = search.trials.relative_error(search.active[0], settings)
        findings = result.findings or tuple(self._unseen_by_the_check(settings))
        differences = () if findings else (*result.differences, *self._beyond_whole_steps(settings))
        defaults = self.roles.destination.defaults
        changed = {name: value for name, value in settings.items() if name not in defaults or value != defaults[name]}
        return Ported(
            compared=replace(result, findings=findings, differences=differences),
            given=self.given,
            changed=changed,
            kept={name: settings[name] for name in settings if name in acting and name not in changed},
            relative_error=error,
        )

    def _describe(self, side: ForkedSide) -> Interface:
        interface = describe_alone(side, None, self.sides.sweep).interface
        return convention_of(interface).in_a_step(interface)

    def _pair(self, roles: ByRole, settings: Settings) -> Pair:
        """Bind both sides anew. Trainers add 1e-8 to a divisor as they please, so float64 is judged as float32."""
        pair = bound_pair(self.sides, roles.pair(self.given, settings), self.source, self.destination)
        return replace(pair, comparison=replace(pair.comparison, as_float32=True))

    def _search(self, fixed: Settings) -> SettingsSearch:
        pair = self._pair(self.roles, {})
        shared, problem = pair.pairing.shared, pair.comparison.problem
        if shared.ratio and "row" in shared.axes and not any(item.answer for item in shared.fields):
            cases = [spread_case(shared, *shape) for shape in _SHAPES]
        else:
            drawn = [case for seed in (0, 1) for case in problem.seeded_cases(seed, ["float64"])]
            ordinary = [case for case in drawn if case.dtype == "float64" and problem.is_ordinary(case)]
            cases = sorted(ordinary, key=lambda case: (case.regime not in problem.usual_regimes, -case.size))
        trials = Trials(self.source, self.destination, shared)
        answered = [trial for trial in map(Trial, cases) if trials.wanted(trial) is not None]
        if not answered:
            trouble = self.source.observe(cases[0]).trouble
            raise ParityError(f"Under these settings, {self.sides.names.reference} {trouble}.")
        first, *reserve = answered
        if entropy := shared.by_role.get("entropy"):
            reserve.append(Trial(first.case, first.case.with_array(entropy.name, 2 * first.case.arrays[entropy.name])))
        values = {**self.roles.source.defaults, **self.given}
        hints = [*_numbers(self.given), *_numbers({name: values[name] for name in self._acting(first, values)})]
        return SettingsSearch(trials, self.roles.destination, [*dict.fromkeys(hints)], fixed, [first], reserve)

    def _acting(self, trial: Trial, values: Settings) -> Iterator[str]:
        """Yield those of the source's numbers that change its result."""
        binding = self.roles.pair(self.given, {}).reference
        for name, value in values.items():
            moved = [{}, *({binding.options[name]: value * factor} for factor in (0.5, 2) if type(value) is float)]
            plain, *others = trial.run(self.source, binding.shared, moved) if moved[1:] else [None]
            if (
                type(value) is int
                or isinstance(value, list | tuple)
                or any(not np.array_equal(plain, o) for o in others)
            ):
                yield name

    def _reads_only_the_sampler(self) -> bool:
        """Tell whether one side's ratio is against the sampler's logprobs, which the other can only take as its old."""
        sides = ((self.source, self.roles.source), (self.destination, self.roles.destination))
        takers = [side for side, own in sides if {"old", "sampler"} <= own.by_role.keys()]
        if len(takers) != 1 or not all("old" in own.by_role for _, own in sides):
            return False
        shared, case = self.search.trials.interface, self.search.active[0].case

        def result(role: str, factor: float) -> Any:
            name = shared.by_role[role].name
            moved = Trial(case.with_array(name, case.arrays[name] * factor))
            return moved.run(takers[0], shared, [self.search.start])[0]

        plain = result("old", 1.0)
        return np.array_equal(plain, result("old", 1.5)) and not np.array_equal(plain, result("sampler", 1.5))

    def _further_trials(self) -> list[Trial]:
        """Return what decides between settings that fit: the batch as a part of a step, and then the value."""
        first, shared = self.search.active[0].case, self.search.trials.interface
        parts = [Trial(_as_part(shared, first, more_rows)) for more_rows in (0, 3)] if self._has_totals else []
        return [*parts, Trial(first, of_value=True)]

    @property
    def _has_totals(self) -> bool:
        return bool(self.roles.source.totals or self.roles.destination.totals)

    def _check(self, settings: Settings, fits: bool) -> Check:
        """Settings that are known not to fit need only a case that shows it."""
        pair = self._pair(self.roles, settings)
        extra = [trial.case for trial in self.search.active if not trial.twin]
        plan = replace(pair.plan, extra=extra, seeds=pair.plan.seeds if fits else 1)
        check = Check(replace(pair, plan=plan), with_invariances=False)
        check.sweep(self.worker)
        return check

    def _unseen_by_the_check(self, settings: Settings) -> Iterator[Finding]:
        trials, names = self.search.trials, self.sides.names
        if any(trial.twin and trials.distances([trial], [settings])[0] for trial in self.search.active):
            message = f"The entropy has another weight in {names.candidate} than in {names.reference}"
            yield Finding("gradient_accuracy", f"{message}, and in training it has a gradient", "gradient")

    def _beyond_whole_steps(self, settings: Settings) -> Iterator[Finding]:
        """Yield how the gradients differ on ordinary batches that are parts of a step, or have per-token advantages."""
        if self._has_totals:
            pair = self._pair(replace(self.roles, in_parts=True), settings)
            shared = pair.pairing.shared
            for more_rows, when in ((0, "In a step of several micro-batches"), (3, "If micro-batches differ in rows")):
                cases = [_as_part(shared, case, more_rows) for case in _ordinary_cases(pair)]
                if found := _first_difference(pair, cases, when):
                    yield found
                    break
        sides = (self.roles.source, self.roles.destination)
        if all("advantage" in side.by_role and len(side.by_role["advantage"].axes) > 1 for side in sides):
            pair = self._pair(replace(self.roles, token_advantages=True), settings)
            if found := _first_difference(pair, _ordinary_cases(pair), "If advantages vary within a row"):
                yield found


def _settings_of(interface: Interface, given: Mapping[str, Any], who: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the source's settings, with what its trainer demands beside them, and then the rest of `given`."""
    settings, rest = given_options(interface, given, who)
    settings |= needed_changes(interface, settings, settings)
    for option in interface.options:
        if option.name not in settings and (option.required or option.unread):
            raise ParityError(f"{who} has no default for {option.name}. Add --set {option.name}=VALUE.")
    return settings, rest


def _numbers(settings: Settings) -> Iterator[float]:
    for value in settings.values():
        items = value if isinstance(value, list | tuple) else [value]
        yield from (float(item) for item in items if type(item) in (int, float) and math.isfinite(item))


def _as_part(interface: Interface, case: Case, more_rows: int) -> Case:
    """Return the case as one of 6 micro-batches, on 2 ranks. The others hold more tokens, and `more_rows` in all."""
    active = interface.active(case)
    return replace(case, totals=Totals(8 * int(active.sum()), 6 * len(active) + more_rows, ranks=2, micro_batches=3))


def _ordinary_cases(pair: Pair) -> list[Case]:
    problem = pair.comparison.problem
    return list(filter(problem.is_ordinary, problem.seeded_cases(0, ["float64"])))


def _first_difference(pair: Pair, cases: Sequence[Case], when: str) -> Finding | None:
    tally = pair.new_tally()
    list(Sweeper(pair.comparison, tally).run(cases))
    is_even = {_is_even(pair.pairing.shared, case) for case in cases}

    def concerns(failure: Outcome) -> bool:
        return "gradient" in failure.judgment.parts and _is_even(pair.pairing.shared, failure.case) in is_even

    found = next(iter(replace(pair.explainer(tally), concerns=concerns).findings()), None)
    return found and replace(found, message=f"{when}, {found.message[0].lower()}{found.message[1:]}", cases=None)


def _is_even(interface: Interface, case: Case) -> bool:
    """Tell whether every micro-batch of the step may hold as many rows as this one."""
    totals = case.totals
    return totals is None or totals.sequences == len(interface.active(case)) * totals.ranks * totals.micro_batches
