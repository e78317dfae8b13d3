"""Causes of the form: the candidate is upstream, given other options or other inputs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from parity_harness.case import Array, Case
from parity_harness.explain.evidence import Evidence
from parity_harness.interface import Field, Interface, with_array, with_options
from parity_harness.result import Cause

Change = Callable[[Case], Case]
UNLIMITED = 1e30


def substitution(evidence: Evidence) -> Cause | None:
    for cause, change in (*_inputs(evidence.interface), *_options(evidence.interface)):
        if evidence.predicts(lambda case, change=change: evidence.upstream(change(case))):  # type: ignore[misc]
            return cause
    return None


def option_values(interface: Interface, case: Case) -> dict[str, Any]:
    return {**interface.defaults, **case.options}


def _options(interface: Interface) -> Iterator[tuple[Cause, Change]]:
    def setting(values: Callable[[dict[str, Any]], dict[str, Any]]) -> Change:
        return lambda case: with_options(case, values(option_values(interface, case)))

    def constant(name: str, value: Any) -> Change:
        return setting(lambda _: {name: value})

    def from_others(sources: dict[str, str]) -> Change:
        return setting(lambda now: {name: now[source] for name, source in sources.items()})

    def unset_at_zero(name: str) -> Change:
        return setting(lambda now: {name: now[name] or interface.defaults[name]})

    def squared(name: str) -> Change:
        return setting(lambda now: {name: now[name] * now[name]})

    numbers = [option.name for option in interface.options if option.kind == "float"]
    for option in (option for option in interface.options if option.kind != "other"):
        name = option.name
        values = {"float": (1.0,), "bool": (False, True)}.get(option.kind, option.choices)
        for value in dict.fromkeys((*([] if option.required else [option.default]), *values)):
            yield (
                Cause("option", f"the option {name} is ignored: it acts as if always {value!r}"),
                constant(name, value),
            )
        if option.kind == "float":
            yield Cause("option", f"the option {name} is ignored: its limit never applies"), constant(name, UNLIMITED)
        if option.kind == "float" and option.default:
            text = f"the option {name} is ignored when it is 0, and its default is used instead"
            yield Cause("option", text), unset_at_zero(name)
        if option.kind == "float":
            yield Cause("option", f"the option {name} is applied twice"), squared(name)
    for first, second in itertools.permutations(numbers, 2):
        if first < second:
            text = f"the options {first} and {second} are swapped"
            yield Cause("option", text), from_others({first: second, second: first})
        yield (
            Cause("option", f"the option {first} is ignored, and {second} used in its place"),
            from_others({first: second}),
        )


def _inputs(interface: Interface) -> Iterator[tuple[Cause, Change]]:
    def changing(field: Field, change: Callable[[Array], Array | None]) -> Change:
        return lambda case: (
            with_array(case, field.name, change(case.arrays[field.name])) if field.name in case.arrays else case
        )

    for field in interface.fields:
        name = field.name
        if field.role == "task":
            yield (
                Cause("pooled", "the tasks are pooled: it normalises over the whole batch"),
                changing(field, np.zeros_like),
            )
        if field.role == "group":
            text = f"the groups in {name} are ignored: the whole batch is one group"
            yield Cause("normaliser", text), changing(field, np.zeros_like)
        if field.role == "weight":
            yield Cause("weights", f"the weights in {name} are ignored"), changing(field, np.ones_like)
            for what, change in (("applied twice", _squared), ("taken without their sign", np.abs)):
                yield Cause("weights", f"the weights in {name} are {what}"), changing(field, change)
            text = f"the weights in {name} are used only as a mask"
            yield Cause("weights", text), changing(field, lambda values: (values != 0).astype(values.dtype))
        if field.role == "mask":
            yield Cause("mask", f"the mask {name} is ignored"), changing(field, np.ones_like)
            yield Cause("mask", f"the mask {name} is inverted"), changing(field, np.logical_not)
        if field.role in ("mask", "weight", "advantage") and "token" in field.axes:
            kind = {"mask": "mask", "weight": "weights"}.get(field.role, "shift")
            for step, fill in itertools.product((1, -1), (0, 1, None)):
                text = f"a shifted {field.role}: {name} is read one position {'late' if step > 0 else 'early'}"
                yield Cause(kind, text), changing(field, _shifting(step, fill))


def _squared(values: Array) -> Array:
    return np.square(values, dtype=np.float64)


def _shifting(step: int, fill: int | None) -> Callable[[Array], Array]:
    def shifted(values: Array) -> Array:
        rolled = np.roll(values, step, -1)
        if fill is not None and values.size:
            rolled[..., min(step, 0)] = fill
        return rolled

    return shifted
