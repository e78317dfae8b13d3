"""Tells whether a condition is true whatever the config holds, as `x != 'a' or x != 'b'` is.

The condition is tried on values at, between and beyond its constants. Any part that is not a comparison with a constant
may be true or false, so a condition that can fail is never called a tautology.
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from parity_cli.preflight.language.parsing import LITERALS

MAX_TRIALS = 2_000

_Trial = Mapping[str, Any]  # a value for each unknown, by its text
_Formula = Callable[[_Trial], bool]

_OPERATORS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_OTHER = object()  # equal to no constant


def is_tautology(condition: ast.expr) -> bool:
    """Tell whether `condition` holds for all values of the types that it compares."""
    translator = _Translator()
    formula = translator.formula(condition)
    candidates = translator.candidates()
    if math.prod(map(len, candidates.values())) > MAX_TRIALS:
        return False
    trials = (dict(zip(candidates, values, strict=True)) for values in itertools.product(*candidates.values()))
    try:
        return all(map(formula, trials))
    except TypeError:  # it compares one key with values of several types
        return False


class _Translator:
    """Turns a condition into a function of its unknowns."""

    def __init__(self) -> None:
        self._unknowns: dict[str, ast.expr] = {}
        self._constants: dict[str, list[Any]] = {}  # what each unknown is compared with
        self._booleans: set[str] = set()

    def candidates(self) -> dict[str, list[Any]]:
        """Return the values to try for each unknown."""
        candidates: dict[str, list[Any]] = {name: [True, False] for name in self._booleans}
        for name, node in self._unknowns.items():
            candidates[name] = _values_around(node, self._constants[name])
        return candidates

    def formula(self, node: ast.expr) -> _Formula:
        match node:
            case ast.BoolOp():
                operands = [self.formula(operand) for operand in node.values]
                return _combine(any if isinstance(node.op, ast.Or) else all, operands)
            case ast.UnaryOp(op=ast.Not()):
                return _negate(self.formula(node.operand))
            case ast.Compare():
                lefts = [node.left, *node.comparators]
                return _combine(all, list(map(self._comparison, lefts, node.ops, node.comparators)))
            case ast.Call(func=ast.Name(id="glob"), args=[_, ast.Constant(value="*" | "**")]):
                return lambda trial: True
        if isinstance(constant := _constant(node), bool):
            return lambda trial: constant
        return self._unknown_boolean(ast.unparse(node))

    def _comparison(self, left: ast.expr, comparator: ast.cmpop, right: ast.expr) -> _Formula:
        if isinstance(comparator, ast.NotIn):
            return _negate(self._comparison(left, ast.In(), right))
        if isinstance(comparator, ast.NotEq):
            return _negate(self._comparison(left, ast.Eq(), right))
        text = ast.unparse(ast.Compare(left, [comparator], [right]))
        if isinstance(comparator, ast.In):
            if isinstance(right, ast.List | ast.Tuple):
                return _combine(any, [self._comparison(left, ast.Eq(), item) for item in right.elts])
            if not _can_hold_text(right, _constant(left)):
                return lambda trial: False
            return self._unknown_boolean(text)

        compare = _OPERATORS[type(comparator)]
        if ast.dump(left) == ast.dump(right):
            return lambda trial: bool(compare(0, 0))
        if _constant(right) is not _OTHER:
            return self._against_constant(left, _constant(right), compare)
        if _constant(left) is not _OTHER:
            return self._against_constant(right, _constant(left), lambda value, constant: compare(constant, value))
        return self._unknown_boolean(text)

    def _against_constant(self, node: ast.expr, constant: Any, compare: Callable[[Any, Any], Any]) -> _Formula:
        if (value := _constant(node)) is not _OTHER:
            return lambda trial: bool(compare(value, constant))
        name = ast.unparse(node)
        self._unknowns[name] = node
        self._constants.setdefault(name, []).append(constant)
        return lambda trial: bool(compare(trial[name], constant))

    def _unknown_boolean(self, text: str) -> _Formula:
        name = f"whether {text}"
        self._booleans.add(name)
        return operator.itemgetter(name)


def _combine(combine: Callable[[Any], bool], operands: list[_Formula]) -> _Formula:
    return lambda trial: combine(operand(trial) for operand in operands)


def _negate(operand: _Formula) -> _Formula:
    return lambda trial: not operand(trial)


def _constant(node: ast.expr) -> Any:
    """Return the value of a literal, or else `_OTHER`."""
    match node:
        case ast.Name(id=name) if name in LITERALS:
            return LITERALS[name]
        case ast.Constant(value=value) if value != math.inf:
            return value
        case ast.UnaryOp(op=ast.USub(), operand=operand) if type(_constant(operand)) in (int, float):
            return -_constant(operand)
    return _OTHER


def _values_around(unknown: ast.expr, constants: list[Any]) -> list[Any]:
    """Return one value from each range in which no comparison with `constants` changes its result."""
    numbers = sorted({Fraction(constant) for constant in constants if type(constant) in (int, float)})
    others = [constant for constant in constants if type(constant) not in (int, float)]
    values = [constant for constant in others if _can_hold_text(unknown, constant)]
    if not numbers:
        return [*values, _OTHER]
    between = [(low + high) / 2 for low, high in itertools.pairwise(numbers)]
    points = [numbers[0] - 1, *numbers, *between, numbers[-1] + 1]
    if _function(unknown) in ("len", "abs"):
        points = [point for point in (*points, Fraction(0)) if point >= 0]
    return [*values, *points]


def _can_hold_text(unknown: ast.expr, text: Any) -> bool:
    """What `lower(...)` returns has no capital letter."""
    return _function(unknown) != "lower" or not isinstance(text, str) or text == text.lower()


def _function(node: ast.expr) -> str | None:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else None
