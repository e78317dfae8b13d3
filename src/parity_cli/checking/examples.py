"""Shows a finding's smallest case, with both sides' numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from parity_cli.reports.model import Block, Table, Text
from parity_harness.case import Array, Case, Observation
from parity_harness.interface import Interface
from parity_harness.result import Example
from parity_harness.targets import target_for

_LISTED, _ROWS = 12, 4


def example_blocks(example: Example, interface: Interface, sides: tuple[str, str]) -> list[Block]:
    sides = ("plain call", "other call") if example.check else sides
    rows = list(_rows(example, interface)) if example.observed.value is not None else []
    return [
        Text(f"Smallest case: {describe_case(example.case, interface)}"),
        *([Table(("", *sides), rows)] if rows else []),
    ]


def example_data(example: Example) -> dict[str, Any]:
    case = example.case

    def listed(array: Array | None) -> Any:
        return None if array is None or array.size > _LISTED * _ROWS else array.tolist()

    def side(observation: Observation) -> dict[str, Any]:
        return {
            "value": listed(observation.value),
            "gradient": listed(observation.gradient),
            "error": observation.error,
        }

    inputs = {name: listed(array) for name, array in case.arrays.items()}
    return {
        "case": {"dtype": case.dtype, "scale": case.scale, "options": case.options, "inputs": inputs},
        "expected": side(example.expected),
        "observed": side(example.observed),
    }


def describe_case(case: Case, interface: Interface) -> str:
    tokens, shape = interface.tokens(case), interface.shape(case)
    size = f"{tokens:,} token{'s' * (tokens != 1)}" + (
        f" in {shape[0]} rows" if len(shape) > 1 and shape[0] > 1 else ""
    )
    inputs = [
        f"{field.name} {_values(array)}"
        for field in interface.present(case)
        if (array := case.arrays[field.name]).size and not (field.role == "mask" and array.all())
    ]
    options = [f"{name}={value!r}" for name, value in case.options.items()] or ["default options"] * bool(
        interface.options
    )
    extras = [f"loss scaled by {case.scale:g}"] * (case.scale != 1) + [f"packed as {list(case.packed)}"] * bool(
        case.packed
    )
    return ", ".join([size, *inputs, *options, case.dtype, *extras])


def _values(array: Array) -> str:
    def number(value: Any) -> str:
        return str(np.float32(value)) if array.dtype.kind == "f" else str(int(value))

    def nested(part: Array) -> str:
        return f"[{', '.join(map(nested, part))}]" if part.ndim else number(part)

    if (array == array.flat[0]).all():
        return ("all " if array.size > 1 else "") + number(array.flat[0])
    if array.size > _LISTED:
        return f"from {number(array.min())} to {number(array.max())}"
    return nested(array[0] if len(array) == 1 and array.ndim > 1 else array)


def _rows(example: Example, interface: Interface) -> Iterator[tuple[str, str, str]]:
    expected, observed = example.expected, example.observed
    outputs = target_for(interface).outputs
    assert expected.value is not None and observed.value is not None
    if observed.value.shape != expected.value.shape:
        return
    for number, name in enumerate(outputs):
        yield from _differing(name, expected.value[number], observed.value[number])
    if not outputs:
        yield from _differing("loss", expected.value, observed.value)
    if expected.gradient is not None and interface.policy:
        name = f"d {outputs[0] if outputs else 'loss'} / d {interface.policy.name}"
        if observed.gradient is None:
            yield name, _pair(expected.gradient.flat[0], 0.0)[0] if expected.gradient.size else "empty", "none"
        else:
            yield from _differing(name, expected.gradient, observed.gradient)


def _differing(name: str, expected: Array, observed: Array) -> Iterator[tuple[str, str, str]]:
    """Yield the elements that differ most, in order of position."""
    with np.errstate(all="ignore"):
        gaps = np.abs(observed - expected) / (np.abs(observed) + np.abs(expected))
    gaps = np.where(observed == expected, 0.0, np.nan_to_num(gaps, nan=2.0)).ravel()
    for at in sorted(np.argsort(-gaps, kind="stable")[: _ROWS if gaps.size <= _LISTED else 2]):
        place = f"[{', '.join(map(str, np.unravel_index(at, expected.shape)))}]" if expected.size > 1 else ""
        yield (name + place, *_pair(expected.flat[at], observed.flat[at]))


def _pair(first: float, second: float) -> tuple[str, str]:
    """Show two numbers to six digits, or to as many as it takes to tell them apart, if that is more than rounding."""
    digits = next((n for n in (6, 9, 12, 15) if f"{first:.{n}g}" != f"{second:.{n}g}"), 6)
    digits = 6 if np.float32(second) == second and abs(first - second) < abs(first) * 2.0**-21 else digits
    return f"{first + 0.0:.{digits}g}", f"{second + 0.0:.{digits}g}"
