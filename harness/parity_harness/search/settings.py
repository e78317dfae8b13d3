"""Searches a function's options for those under which it does what another does. It knows no option by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from parity_harness.model.interface import Interface
from parity_harness.problems.drawing import plain_value, required_options
from parity_harness.search.distance import Settings, Trial, Trials
from parity_harness.search.plan import needed_changes
from parity_stubs.option import Option

# The calls of the function that one round of the search may take.
_BUDGET = 2500
# A change must bring the distance down to this share. One that gains less is fitting noise.
_GAIN = 0.98
# A number that the source has in its code, and not among its options, is looked for up to so many digits.
_DIGITS = 4
_DECADES = range(-5, 4)
# A bound that nothing reaches, for a function that infinity would turn to NaN.
_WIDE = 1e9


@dataclass
class SettingsSearch:
    """`hints` are the numbers to try first, and `fixed` is what the user has set of the destination.

    The search steers by the `active` trials. One in `reserve` joins them once it refutes settings that fit those.
    """

    trials: Trials
    interface: Interface
    hints: Sequence[float]
    fixed: Settings
    active: list[Trial]
    reserve: list[Trial]
    _limit: int = field(default=0, init=False)

    @property
    def start(self) -> Settings:
        options = [option for option in self.interface.options if option.kind != "other" or _is_a_range(option)]
        settings = {option.name: option.default for option in options} | required_options(options) | dict(self.fixed)
        return settings | needed_changes(self.interface, settings, self.fixed)

    def distance(self, settings: Settings) -> float:
        return self.trials.distances(self.active, [settings])[0]

    def nearest(self, *, thorough: bool) -> Settings:
        """Return settings that fit every trial, or else the nearest that were found."""
        best = self.start
        while True:
            self._limit = self.trials.runs + _BUDGET
            best = self._descended(best)
            best = self._simplified(self._escaped(best) if thorough else best)
            refuting = [trial for trial in self.reserve if self.trials.distances([trial], [best])[0]]
            if self.distance(best) or not refuting:
                return best
            self.reserve.remove(refuting[0])
            self.active.append(refuting[0])

    def preferred(self, settings: Settings, further: Sequence[Trial]) -> Settings:
        """Of the neighbours that fit as well, return the first that fits one more of the `further` trials."""
        for trial in further:
            if self.trials.distances([trial], [settings])[0]:
                moves = [moved for option in self._switches for moved in self._moves(settings, option)]
                distances = self.trials.distances([*self.active, trial], moves)
                fitting = (moved for moved, distance in zip(moves, distances, strict=True) if not distance)
                settings = next(
                    (item for item in fitting if not self.trials.distances(self.reserve, [item])[0]), settings
                )
            if not self.trials.distances([trial], [settings])[0]:
                self.reserve.append(trial)
        return settings

    def plainest(self, settings: Settings, wide: Sequence[Trial]) -> Settings:
        """Give a bound that nothing reaches a value that says so, unless it fits the `wide` trials worse."""
        for option in (item for item in self._numbers if settings[item.name] != self.start[item.name]):
            for value in () if _is_a_range(option) else _allowed(option, [None, 0.0, 1.0, math.inf]):
                moved = {**settings, option.name: value}
                if needed_changes(self.interface, moved, ()):
                    continue
                fits = not self.distance(moved) and not self.trials.distances(self.reserve, [moved])[0]
                if fits and operator.le(*self.trials.distances(wide, [moved, settings])):
                    settings = moved
                    break
        return settings

    def matters(self, settings: Settings, option: Option) -> bool:
        """Tell whether some other value of an option would change the result."""
        if option.name not in settings:
            return False
        if option.kind in ("float", "int"):
            values = _allowed(option, [0.01, 1.1, 7.0, plain_value(option)])[:3]
        else:
            values = [[0.9, 1.1]] if _is_a_range(option) else _allowed(option, option.choices or (False, True))
        tried = [{**settings, option.name: value} for value in values]
        return any(math.isfinite(d) and d != self.distance(settings) for d in self.trials.distances(self.active, tried))

    def in_effect(self, settings: Settings, option: Option) -> Any:
        """Return an option's value, or if that is None, the number that the function is seen to use in its place."""
        if settings[option.name] is not None or option.kind != "float":
            return settings[option.name]
        numbers = filter(None, _allowed(option, self._values(option, settings)))
        for number in (item for item in numbers if not self.distance({**settings, option.name: item})):
            tried = [{**settings, option.name: number * factor} for factor in (1.0, 0.9, 1.1)]
            same, lower, higher = self.trials.distances([*self.active, *self.reserve], tried)
            if not same and lower and higher:
                return number
        return None

    @property
    def _switches(self) -> list[Option]:
        return [o for o in self.interface.options if o.kind in ("choice", "bool") and o.name not in self.fixed]

    @property
    def _numbers(self) -> list[Option]:
        free = (option for option in self.interface.options if option.name not in self.fixed)
        return [option for option in free if option.kind in ("float", "int") or _is_a_range(option)]

    def _is_over(self, settings: Settings) -> bool:
        return not self.distance(settings) or self.trials.runs > self._limit

    def _descended(self, settings: Settings, held: Collection[str] = ()) -> Settings:
        """Make the one change that gains most, for as long as any does."""
        while not self._is_over(settings):
            # Of equal gains the first wins. A weight of 0 is safer than a switch, which may do more than shows here.
            options = [*(option for option in self._numbers if self.matters(settings, option)), *self._switches]
            moves = [moved for option in options if option.name not in held for moved in self._moves(settings, option)]
            best = self._best(settings, moves)
            if best is settings:
                break
            settings = best
        return settings

    def _escaped(self, best: Settings) -> Settings:
        """A switch may make things worse until its own numbers are set, and a number may be none of the hints."""
        while not self._is_over(best):
            found = self._tuned(best)
            for held, moved in self._leaps(best):
                if self._is_over(found):
                    break
                found = self._best(found, [self._descended(self._descended(moved, held))])
            if found is best:
                break
            best = found
        return best

    def _leaps(self, best: Settings) -> Iterator[tuple[list[str], Settings]]:
        """Yield changes to descend from, and the names to hold meanwhile: from the best settings, then the defaults."""
        for base in (best, self.start):
            thrown = [(option.name, moved) for option in self._switches for moved in self._moves(base, option)]
            thrown.sort(key=lambda item: self.distance(item[1]))
            for name, moved in thrown:
                if self.distance(moved) != self.distance(base):
                    yield [name], moved
                else:
                    yield from (([name, other], opened) for other, opened in self._opened(base, moved))
            for option in (item for item in self._numbers if not base[item.name] and self.matters(base, item)):
                yield from (([option.name], moved) for moved in self._with_each(base, option, self._given_numbers))

    def _opened(self, before: Settings, after: Settings) -> Iterator[tuple[str, Settings]]:
        """A switch that changes nothing may let another option act, as one for a KL term does its weight of 0."""
        for option in (*self._numbers, *self._switches):
            is_untouched = before[option.name] == after[option.name]
            if is_untouched and self.matters(after, option) and not self.matters(before, option):
                is_number = option.kind in ("float", "int")
                moves = self._with_each(after, option, self._given_numbers) if is_number else self._moves(after, option)
                yield from ((option.name, moved) for moved in moves)

    @property
    def _given_numbers(self) -> list[float]:
        return [hint for hint in self.hints if hint and math.isfinite(hint)]

    def _tuned(self, settings: Settings) -> Settings:
        """Set each number digit by digit, so that of those which fit, the shortest is found."""
        best = settings
        for option in self._numbers:
            if self._is_over(best) or _is_a_range(option) or not self.matters(best, option):
                continue
            values = [float(f"{digit}e{decade}") for decade in _DECADES for digit in (1, 2, 3, 5, 7)]
            found = best
            for digits in range(1, _DIGITS + 1):
                found = self._best(found, self._with_each(found, option, values), gain=1.0)
                value = found[option.name]
                if not value or not math.isfinite(value) or not self.distance(found):
                    break
                step = 10.0 ** (math.floor(math.log10(abs(value))) - digits)
                values = [float(f"{value + step * count:.{_DIGITS + 2}g}") for count in range(-15, 16)]
            best = self._best(best, [found])
        return best if best is settings else self._descended(best)

    def _simplified(self, settings: Settings) -> Settings:
        """Put back the default of each option whose change gains nothing."""
        start = self.start
        for name in (name for name in reversed([*start]) if start[name] != settings[name]):
            back = {**settings, name: start[name]}
            is_allowed = not needed_changes(self.interface, back, ())
            if is_allowed and self.distance(back) * _GAIN <= self.distance(settings):
                return self._simplified(back)
        return settings

    def _best(self, settings: Settings, others: Sequence[Settings], gain: float = _GAIN) -> Settings:
        distances = self.trials.distances(self.active, others)
        is_better = min(distances, default=math.inf) < gain * self.distance(settings)
        return others[distances.index(min(distances))] if is_better else settings

    def _moves(self, settings: Settings, option: Option) -> list[Settings]:
        return self._with_each(settings, option, self._values(option, settings))

    def _with_each(self, settings: Settings, option: Option, values: Sequence[Any]) -> list[Settings]:
        """Return the settings with each value that the trainer allows, and with whatever else it then demands."""
        moves: list[Settings] = []
        for value in _allowed(option, values):
            moved = {**settings, option.name: value}
            for _ in range(2):  # what is demanded may have demands of its own
                moved |= needed_changes(self.interface, moved, {option.name, *self.fixed})
            if moved != settings and not needed_changes(self.interface, moved, ()):
                moves.append(moved)
        return moves

    def _values(self, option: Option, settings: Settings) -> list[Any]:
        """A trainer may give a bound as a ratio, or as its distance from 1, and may leave it out by making it wide."""
        if option.kind in ("choice", "bool"):
            return [*(option.choices or (False, True)), None]
        derived = [float(f"{value:.12g}") for hint in self.hints for value in (hint - 1, hint + 1, 1 - hint)]
        numbers = [*self.hints, 0.0, 1.0, *(value for value in derived if value > 0), _WIDE]
        if _is_a_range(option):
            low, high = settings[option.name]
            return [*([number, high] for number in numbers), *([low, number] for number in numbers)]
        return [option.default, None, *numbers]


def _is_a_range(option: Option) -> bool:
    ends = option.default if isinstance(option.default, list | tuple) else ()
    return len(ends) == 2 and all(type(end) in (int, float) for end in ends)


def _allowed(option: Option, values: Sequence[Any]) -> list[Any]:
    if option.kind == "int":
        values = [int(value) if isinstance(value, float) and value.is_integer() else value for value in values]
    return list({repr(value): value for value in values if option.problem(value) is None}.values())
