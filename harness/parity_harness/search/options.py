"""Finds by trial which values of its options a function refuses. One that a trainer declares has bounds of its own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from parity_harness.model.case import Case
from parity_harness.model.interface import Interface
from parity_harness.problems import problem_of
from parity_harness.problems.drawing import plain_value, required_options
from parity_harness.sides.base import Side
from parity_stubs.option import Option

_NUMBERS = {"float": (0.0, 0.01, 0.5, 1.0, 1.5, 10.0), "int": (1, 2, 7, 64), "bool": (False, True)}


def with_usable_options(side: Side, interface: Interface, fixed: dict[str, Any]) -> Interface:
    """Narrow each option to the values for which the function does not raise, with the others plain or all set."""
    problem = problem_of(replace(interface, fields=tuple(replace(item, optional=False) for item in interface.fields)))
    drawn = [case for case in problem.seeded_cases(0, ["float32"]) if problem.is_ordinary(case)]
    unset = {o.name: plain_value(o) for o in interface.options if o.default is None and o.kind in _NUMBERS}
    plain = replace(max(drawn[:6], key=lambda case: case.size), options=required_options(interface.options) | fixed)
    bases = [plain, replace(plain, options=unset | plain.options)]
    if all(side.observe(base).value is None for base in bases):
        return interface

    options, unchecked = [], list(interface.unchecked)
    for option in interface.options:
        values = [value for value in option.choices or _NUMBERS.get(option.kind, ()) if not option.problem(value)]
        usable = values if option.name in fixed else [value for value in values if _runs(side, bases, option, value)]
        options.append(option if usable == values else _narrowed(option, values, usable))
        if option.choices and (refused := [value for value in values if value not in usable]):
            unchecked.append(f"{option.name} = {' or '.join(map(repr, refused))} (the reference raises)")
    if side.observe(plain).value is None:  # some option that may be None is needed after all
        needed = [name for name in unset if side.observe(bases[1].with_options({name: None})).value is None]
        options = [replace(option, required=True) if option.name in needed else option for option in options]
    return replace(interface, options=tuple(options), unchecked=tuple(unchecked))


def _runs(side: Side, bases: list[Case], option: Option, value: Any) -> bool:
    return any(side.observe(base.with_options({option.name: value})).value is not None for base in bases)


def _narrowed(option: Option, tried: list[Any], usable: list[Any]) -> Option:
    if option.choices and usable:
        return replace(option, choices=tuple(usable))
    if option.kind == "bool" or not set(usable) - {option.default}:
        return replace(option, kind="other", choices=())
    ends = [*usable, *([] if option.default is None else [option.default])]
    if usable[0] != tried[0]:
        below = tried[tried.index(usable[0]) - 1]
        # A function that refuses 0 or 1 most often takes anything above it.
        option = replace(option, ge=None, gt=below) if below in (0, 1) else replace(option, ge=min(ends), gt=None)
    return option if usable[-1] == tried[-1] else replace(option, le=max(ends), lt=None)
