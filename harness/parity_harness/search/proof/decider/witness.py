"""Finds numbers in a region, well inside it and of ordinary size where it has such. Only a real run confirms them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import z3

from parity_harness.search.proof.decider import solver
from parity_harness.search.proof.decider.guessing import guess
from parity_harness.search.proof.decider.polynomials import ARGUMENTS
from parity_harness.search.proof.decider.solver import Conditions, Expression, Problem, rational, unknown
from parity_harness.search.proof.terms import NIL, Term, Variable

_MARGINS = (1e-12, 1e-9, 1e-7, 1e-5, 1e-3, 0.02, 0.25)
_LIMITS = (1e12, 2e5, 1000, 30, 4)
_EXPONENT_LIMITS = (80, 20, 3)
_GRID = [Fraction(sign * point) for point in (0.5, 1, 2, 4, 8, 16, 32, 64, 80) for sign in (1, -1)]
_ROUNDS = 8
_SLACK = Fraction(1, 10**9)


def witness(conditions: Conditions, usual: Mapping[str, float]) -> dict[Variable, float] | None:
    """Return a value for each variable of the conditions. A variable takes its `usual` value where it can."""
    values: dict[Variable, float] = {}
    for group in solver.components(conditions):
        found = guess(group, usual) or _Search(group).run(usual)
        if found is None:
            return None
        values |= found
    return values


class _Search:
    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.atoms = solver.atoms_in(conditions)
        self.variables = [atom for atom in self.atoms if atom.op == "variable"]
        # A ratio is settled before the probabilities, which then have one degree of freedom left.
        curves = [atom for atom in self.atoms if atom.op in ("exp", "log")]
        self.curves = solver.exponentials(sorted(curves, key=lambda atom: -len(ARGUMENTS[atom].items)))
        self.problem = Problem(conditions)
        self.problem.constraints += [solver.around(pair, point) for pair in self.curves for point in _GRID]

    def run(self, usual: Mapping[str, float]) -> dict[Variable, float] | None:
        if self.problem.solve()[1] is None:
            return None
        granted: list[Expression] = []
        stages = [0]
        for wishes in self._wishes(usual):
            if wishes and self.problem.solve(*granted, *wishes)[1] is not None:
                granted += wishes
            else:
                for wish in wishes:
                    granted += [wish] if self.problem.solve(*granted, wish)[1] is not None else []
            stages.append(len(granted))
        # z3 knows the exponential only roughly, and may have granted too much.
        for count in sorted({*stages[::-3], 0}, reverse=True):
            if (model := self._realised(granted[:count])) is not None:
                return {atom.detail: float(_value(model, unknown(atom))) for atom in self.variables}
        return None

    def _wishes(self, usual: Mapping[str, float]) -> list[list[Expression]]:
        """Return what would make a good example, the most needed first."""
        numbers = [unknown(atom) for atom in self.variables]
        sizes = [[z3.And(x <= rational(limit), x >= rational(-limit)) for x in numbers] for limit in _LIMITS]
        exponents = [[z3.And(x <= limit, x >= -limit) for x, _ in self.curves] for limit in _EXPONENT_LIMITS]
        margins = [self._margins(rational(margin)) for margin in _MARGINS]
        named = [atom for atom in self.variables if atom.detail.name in usual]
        plain = [unknown(atom) == rational(usual[atom.detail.name]) for atom in named]
        return [sizes[0], exponents[0], *margins[:5], *sizes[1:], *exponents[1:], margins[5], plain, margins[6]]

    def _margins(self, margin: Expression) -> list[Expression]:
        values = [solver.expression(whole) for whole, signs in self.conditions.items() if signs != NIL]
        return [z3.Or(value >= margin, value <= -margin) for value in values]

    def _realised(self, granted: list[Expression]) -> Any:
        """Return a model in which each exponential has its true value, and each integer is one."""
        for _ in range(_ROUNDS):
            pins = list(granted)
            model = self.problem.solve(*pins)[1]
            if model is None:
                return None
            for atom in (atom for atom in self.variables if atom.is_integer):
                model = model and self._pinned(pins, _whole_numbers(model, atom))
            for pair in self.curves if model else ():
                points = _points(model, pair)
                model = self._pinned(pins, [_on_the_curve(pair, point) for point in points])
                if model is None:
                    self.problem.constraints += [solver.around(pair, point) for point in points]
                    break
            if model is not None:
                return model
        return None

    def _pinned(self, pins: list[Expression], choices: list[Expression]) -> Any:
        for choice in choices:
            if (model := self.problem.solve(*pins, choice)[1]) is not None:
                pins.append(choice)
                return model
        return None


def _whole_numbers(model: Any, atom: Term) -> list[Expression]:
    value = _value(model, unknown(atom))
    return [unknown(atom) == number for number in dict.fromkeys((math.ceil(value), math.floor(value)))]


def _points(model: Any, pair: tuple[Expression, Expression]) -> list[Fraction]:
    """Return the exponent that a model has, the one that its exponential has, and the middle of the two."""
    x, y = (_value(model, part) for part in pair)
    logarithm = Fraction(f"{math.log(y):.12g}") if 1e-300 < y < 1e300 else x
    return list(dict.fromkeys((x, logarithm, Fraction(f"{float(x + logarithm) / 2:.6g}"))))


def _on_the_curve(pair: tuple[Expression, Expression], point: Fraction) -> Expression:
    x, y = pair
    if abs(point) > 600:
        return z3.And(x == rational(point), y < rational(1e-200), point < 0)
    low, high = solver.exp_bounds(point, _SLACK)
    return z3.And(x == rational(point), y >= low, y <= high)


def _value(model: Any, expression: Expression) -> Fraction:
    value = model.eval(expression, model_completion=True)
    return Fraction((value.approx(20) if z3.is_algebraic_value(value) else value).as_fraction())
