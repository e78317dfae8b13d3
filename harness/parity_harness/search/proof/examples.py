"""Between the values of a formula's variables and a case that can be run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from parity_harness.model.case import Case, Observation, Totals, cotangent
from parity_harness.model.dtypes import round_to
from parity_harness.model.interface import LOGPROBS, Interface
from parity_harness.problems.base import PLAIN
from parity_harness.problems.drawing import Rng, plain_value
from parity_harness.search.proof import terms
from parity_harness.search.proof.evaluation import evaluator, laid_out
from parity_harness.search.proof.formulas import INCOMING, TOTALS, Formula, Shape, Variant, incoming_variable
from parity_harness.search.proof.goals import axes_of
from parity_harness.search.proof.terms import Term, Variable

MAX_TOKENS = 300_000
# A function may compute in float32 whatever its inputs, and a wrong formula is off by far more.
_TRACE_TOLERANCE = 1e-4


def usual_values(variant: Variant, interface: Interface) -> dict[str, float]:
    """Return the numbers that an example takes where it is free to."""
    values = {INCOMING.name: 1.0} | {f"{axis}s": 1.0 for axis in interface.axes}
    for option in interface.options:
        if option.name in variant.symbols:
            is_plain = isinstance(option.default, int | float) and math.isfinite(option.default)
            values[option.name] = (
                option.default if is_plain and not option.problem(option.default) else plain_value(option)
            )
    return values


def case_from(
    found: Mapping[Variable, float], variant: Variant, interface: Interface, shape: Shape | None
) -> Case | None:
    """With no shape, the lengths are among the variables, and all tokens are alike. Return None if it is too long."""
    numbers = usual_values(variant, interface) | {key.name: value for key, value in found.items() if not key.index}
    sizes = dict(zip(interface.axes, shape or [round(numbers[f"{axis}s"]) for axis in interface.axes], strict=True))
    if math.prod(sizes.values()) > MAX_TOKENS:
        return None
    arrays = {}
    for item in (item for item in interface.fields if item.name not in variant.absent):
        usual = PLAIN.get(item.role, 0.5) if item.is_float else 1.0
        array = np.full([sizes[axis] for axis in item.axes], numbers.get(item.name, usual))
        for variable, value in found.items():
            if variable.name == item.name and variable.index:
                array[variable.index] = value
        arrays[item.name] = round_to(array, variant.dtype) if item.is_float else array != 0
    integers = {option.name for option in interface.options if option.kind == "int"}
    symbols = {name: round(numbers[name]) if name in integers else float(numbers[name]) for name in variant.symbols}
    totals = None
    if variant.has_totals:
        least = {"tokens": math.prod(sizes.values()), "sequences": sizes.get("row", 1)}
        totals = Totals(**{name: round(numbers.get(item.name, least.get(name, 1))) for name, item in TOTALS.items()})
    scale = float(round_to(np.array(numbers[INCOMING.name]), variant.dtype))
    return Case(arrays, {**variant.settings, **symbols}, variant.dtype, "solved", scale=scale, totals=totals)


def random_case(rng: Rng, variant: Variant, interface: Interface, shape: Shape) -> Case:
    ranges = {"weight": (0.1, 2.0), **dict.fromkeys(LOGPROBS, (-1.5, -0.1))}
    sizes = dict(zip(interface.axes, shape, strict=True))
    found = {Variable(INCOMING.name): 0.75} | {item: 40 + 3 * number for number, item in enumerate(TOTALS.values())}
    for item in interface.fields:
        for place in np.ndindex(*(sizes[axis] for axis in item.axes)):
            low, high = ranges.get(item.role, (-2, 2))
            is_active = rng.random() < 0.7 or not place[-1]
            found[Variable(item.name, index=place)] = rng.uniform(low, high) if item.is_float else is_active
    case = case_from(found, variant, interface, shape)
    assert case is not None
    return case


def values_of(case: Case, interface: Interface) -> dict[str, Any]:
    """Return the value that a case gives each variable, by name."""
    sizes = dict(zip(interface.axes, interface.shape(case), strict=True))
    values = {**case.arrays, INCOMING.name: case.scale}
    values |= {name: value for name, value in case.options.items() if isinstance(value, int | float)}
    values |= {terms.length(axis).detail.name: size for axis, size in sizes.items()}
    values |= {TOTALS[name].name: count for name, count in asdict(case.totals).items()} if case.totals else {}
    if interface.outputs:
        incoming = cotangent(case, (len(interface.outputs), *(sizes[axis] for axis in interface.output_axes)))
        values |= {incoming_variable(output, ()).name: array for output, array in enumerate(incoming)}
    return values


def predicts(formula: Formula, case: Case, interface: Interface, observed: Observation, shape: Shape | None) -> bool:
    """Tell whether a real run did what its formula says. What the formula leaves unknown is not held against it."""
    evaluate = evaluator(values_of(case, interface))
    if not all(_can_be_worked_out(path.condition) for path in formula.paths):
        return True
    path = next((path for path in formula.paths if evaluate(path.condition).all()), None)
    if path is None or path.doubt:
        return path is not None
    if path.raises or observed.value is None:
        return path.raises and observed.value is None
    for part, term in path.parts:
        real = observed.value if part.kind == "value" else observed.gradients.get(part.name)
        if part.kind not in ("value", "gradient") or not _can_be_worked_out(term):
            continue
        if not np.isfinite(predicted := evaluate(term)).all():
            continue
        here = 0.0 if real is None else laid_out(real[part.index], () if shape else axes_of(part, interface))
        size = 0.0 if real is None else np.abs(real).max()
        if not np.allclose(here, predicted, rtol=0, atol=_TRACE_TOLERANCE * (size + 0.1)):
            return False
    return True


def _can_be_worked_out(term: Term) -> bool:
    return all(part.op not in ("unknown", "call") for part in terms.parts_of(term))
