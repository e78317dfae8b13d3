"""The operators and functions of an expression. None converts a type: the string "false" is not false."""

import ast
import fnmatch
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

from simpleeval import safe_add

from parity_cli.preflight.document import MAX_INTEGER_BITS, Branch, Undecided, kind

_BOOLEAN, _NUMBER, _STRING, _LIST, _TABLE = map(kind, (True, 0, "", [], {}))


class WrongType(Undecided):
    """`culprits` are the operands that may be at fault, the likelier first."""

    def __init__(self, why: str, *culprits: Any) -> None:
        super().__init__(why)
        self.culprits = culprits


def need(value: Any, *kinds: str) -> Any:
    """Return `value`, which must be of one of `kinds`."""
    if kind(value) not in kinds:
        raise WrongType(f"{kind(value)} where {' or '.join(kinds)} is needed", value)
    return value


def boolean(value: Any) -> bool:
    return bool(need(value, _BOOLEAN))


def equal(left: Any, right: Any) -> bool:
    """Compare two values of one type, or either with null. Were unlike types merely unequal, `!=` would pass them."""
    if left is None or right is None:
        return left is right
    if kind(left) != kind(right):
        raise WrongType(f"{kind(left)} compared with {kind(right)}", left, right)
    if kind(left) == _LIST:
        return len(left) == len(right) and all(map(equal, left, right))
    if kind(left) == _TABLE:
        return left.keys() == right.keys() and all(equal(left[name], right[name]) for name in left)
    return bool(left == right)


def _member(value: Any, among: Any) -> bool:
    if kind(need(among, _LIST, _STRING, _TABLE)) != _LIST:
        return need(value, _STRING) in among
    alike = [item for item in among if value is None or kind(item) == kind(value)]
    if not alike and any(item is not None for item in among):
        raise WrongType(f"{kind(value)} sought in a list that holds none", value, among)
    return any(equal(value, item) for item in alike)


def _numeric(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*operands: Any) -> Any:
        try:
            result = function(*(need(operand, _NUMBER) for operand in operands))
        except ZeroDivisionError:
            raise WrongType("a division by zero", operands[1]) from None
        if isinstance(result, int) and result.bit_length() > MAX_INTEGER_BITS:
            raise OverflowError
        return result

    return checked


def _add(left: Any, right: Any) -> Any:
    return safe_add(left, right) if kind(left) == kind(right) == _STRING else _numeric(operator.add)(left, right)


def _items(values: Any, of: str) -> list[Any]:
    return [need(value, of) for value in need(values, _LIST)]


def _extreme(pick: Callable[[list[Any]], Any]) -> Callable[[Any], Any]:
    def extreme(values: Any) -> Any:
        if not (numbers := _items(values, _NUMBER)):
            raise WrongType("an empty list where numbers are needed", values)
        return next((number for number in numbers if number != number), pick(numbers))  # min and max can hide a NaN

    return extreme


def _distinct(values: Any) -> bool:
    items = [(kind(item), need(item, _BOOLEAN, _NUMBER, _STRING, kind(None))) for item in need(values, _LIST)]
    return len(set(items)) == len(items)


def _split(text: Any, separator: Any) -> list[str]:
    parts = need(text, _STRING).split(need(separator, _STRING) or None) if text != "" else []
    return [part.strip() for part in parts]


def _number(text: Any) -> int | float:
    try:
        return int(text) if re.fullmatch(r"\s*[-+]?\d{1,300}\s*", need(text, _STRING)) else float(text)
    except ValueError:
        raise WrongType("text that is not a number", text) from None


def _gpus(text: Any) -> list[str]:
    """Read CUDA_VISIBLE_DEVICES. CUDA takes any unique prefix of a UUID, and an index could be any UUID's device."""
    names = _split(text, ",")
    if all(re.fullmatch(r"[0-9]{1,9}", name) for name in names):
        names = [str(int(name)) for name in names]
        repeated = len(set(names)) < len(names)
    elif all(re.fullmatch(r"(GPU|MIG)-[\w/-]+", name) for name in names):
        repeated = any(b.startswith(a) for a, b in itertools.pairwise(sorted(map(str.lower, names))))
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
    "abs": lambda number: abs(need(number, _NUMBER)),
    "all": lambda values: all(_items(values, _BOOLEAN)),
    "any": lambda values: any(_items(values, _BOOLEAN)),
    "distinct": _distinct,
    "glob": lambda text, pattern: fnmatch.fnmatchcase(need(text, _STRING), need(pattern, _STRING)),
    "gpus": _gpus,
    "lower": lambda text: need(text, _STRING).lower(),
    "max": _extreme(max),
    "min": _extreme(min),
    "number": _number,
    "split": _split,
    "sum": lambda values: sum(_items(values, _NUMBER)),
}

# These look at a list or a table without resolving its items.
SHALLOW_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": lambda value: len(value.names if isinstance(value, Branch) else need(value, _LIST, _STRING)),
    "is_bool": lambda value: kind(value) == _BOOLEAN,
    "is_int": lambda value: type(value) is int,
    "is_list": lambda value: kind(value) == _LIST,
    "is_number": lambda value: kind(value) == _NUMBER,
    "is_string": lambda value: kind(value) == _STRING,
    "is_table": lambda value: kind(value) == _TABLE,
}
