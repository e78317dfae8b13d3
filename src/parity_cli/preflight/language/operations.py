"""The operators and functions of an expression. None converts a type: the string "false" is not false."""

import ast
import fnmatch
import itertools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from parity_cli.preflight.document import (
    BOOLEAN,
    LIST,
    MAX_INTEGER_BITS,
    NULL,
    NUMBER,
    STRING,
    TABLE,
    Container,
    EvaluationError,
    kind,
)

MAX_JOINED_CHARACTERS = 100_000


class WrongType(EvaluationError):
    """An operation cannot take its operands. `operands` are those that may be at fault, the likelier first."""

    def __init__(self, why: str, *operands: Any) -> None:
        super().__init__(why)
        self.operands = operands


def require(value: Any, *kinds: str) -> Any:
    """Return `value`, which must be of one of `kinds`."""
    if kind(value) not in kinds:
        raise WrongType(f"{kind(value)} where {' or '.join(kinds)} is needed", value)
    return value


def boolean(value: Any) -> bool:
    return bool(require(value, BOOLEAN))


def equal(left: Any, right: Any) -> bool:
    """Compare two values of one type, or either with null. Were unlike types merely unequal, `!=` would pass them."""
    if left is None or right is None:
        return left is right
    if kind(left) != kind(right):
        raise WrongType(f"{kind(left)} compared with {kind(right)}", left, right)
    if kind(left) == LIST:
        return len(left) == len(right) and all(map(equal, left, right))
    if kind(left) == TABLE:
        return left.keys() == right.keys() and all(equal(left[name], right[name]) for name in left)
    return bool(left == right)


def _member(value: Any, among: Any) -> bool:
    require(among, LIST, STRING, TABLE)
    if kind(among) != LIST:
        return require(value, STRING) in among
    alike = [item for item in among if value is None or kind(item) == kind(value)]
    if not alike and any(item is not None for item in among):
        raise WrongType(f"{kind(value)} sought in a list that holds none", value, among)
    return any(equal(value, item) for item in alike)


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*operands: Any) -> Any:
        try:
            result = function(*(require(operand, NUMBER) for operand in operands))
        except ZeroDivisionError:
            raise WrongType("a division by zero", operands[1]) from None
        if isinstance(result, int) and result.bit_length() > MAX_INTEGER_BITS:
            raise OverflowError
        return result

    return checked


def _add(left: Any, right: Any) -> Any:
    if kind(left) != STRING or kind(right) != STRING:
        return _numeric(operator.add)(left, right)
    if len(left) + len(right) > MAX_JOINED_CHARACTERS:
        raise OverflowError
    return left + right


def _items(values: Any, of: str) -> list[Any]:
    return [require(value, of) for value in require(values, LIST)]


def _extreme(pick: Callable[[list[Any]], Any]) -> Callable[[Any], Any]:
    def extreme(values: Any) -> Any:
        if not (numbers := _items(values, NUMBER)):
            raise WrongType("an empty list where numbers are needed", values)
        if any(isinstance(number, float) and math.isnan(number) for number in numbers):
            return math.nan  # which min and max can hide
        return pick(numbers)

    return extreme


def _distinct(values: Any) -> bool:
    items = [(kind(item), require(item, BOOLEAN, NUMBER, STRING, NULL)) for item in require(values, LIST)]
    return len(set(items)) == len(items)


def _split(text: Any, separator: Any) -> list[str]:
    if not require(text, STRING):
        return []
    parts = text.split(require(separator, STRING) or None)
    return [part.strip() for part in parts]


def _number(text: Any) -> int | float:
    if re.fullmatch(r"\s*[-+]?\d{1,300}\s*", require(text, STRING)):
        return int(text)
    try:
        return float(text)
    except ValueError:
        raise WrongType("text that is not a number", text) from None


def _gpus(text: Any) -> list[str]:
    """Read CUDA_VISIBLE_DEVICES. CUDA takes any unique prefix of a UUID, and an index could be any UUID's device."""
    names = _split(text, ",")
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in names):
        names = [str(int(name)) for name in names]
        repeated = len(set(names)) < len(names)
    elif all(re.fullmatch(r"(GPU|MIG)-[\w/-]+", name) for name in names):
        uuids = sorted(name.lower() for name in names)
        repeated = any(longer.startswith(prefix) for prefix, longer in itertools.pairwise(uuids))
    else:
        raise WrongType("neither a list of GPU indices nor one of UUIDs", text)
    if repeated:
        raise WrongType("one GPU named twice", text)
    return names


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Eq: equal,
    ast.NotEq: lambda left, right: not equal(left, right),
    ast.In: _member,
    ast.NotIn: lambda value, among: not _member(value, among),
    ast.Lt: _numeric(operator.lt),
    ast.LtE: _numeric(operator.le),
    ast.Gt: _numeric(operator.gt),
    ast.GtE: _numeric(operator.ge),
    ast.Add: _add,
    ast.Sub: _numeric(operator.sub),
    ast.Mult: _numeric(operator.mul),
    ast.Div: _numeric(operator.truediv),
    ast.FloorDiv: _numeric(operator.floordiv),
    ast.Mod: _numeric(operator.mod),
    ast.USub: _numeric(operator.neg),
    ast.Not: lambda value: not boolean(value),
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda number: abs(require(number, NUMBER)),
    "all": lambda values: all(_items(values, BOOLEAN)),
    "any": lambda values: any(_items(values, BOOLEAN)),
    "distinct": _distinct,
    "glob": lambda text, pattern: fnmatch.fnmatchcase(require(text, STRING), require(pattern, STRING)),
    "gpus": _gpus,
    "lower": lambda text: require(text, STRING).lower(),
    "max": _extreme(max),
    "min": _extreme(min),
    "number": _number,
    "split": _split,
    "sum": lambda values: sum(_items(values, NUMBER)),
}

# These look at a list or a table without resolving its items.
STRUCTURE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": lambda value: len(value.names if isinstance(value, Container) else require(value, LIST, STRING)),
    "is_bool": lambda value: kind(value) == BOOLEAN,
    "is_int": lambda value: type(value) is int,
    "is_list": lambda value: kind(value) == LIST,
    "is_number": lambda value: kind(value) == NUMBER,
    "is_string": lambda value: kind(value) == STRING,
    "is_table": lambda value: kind(value) == TABLE,
}
