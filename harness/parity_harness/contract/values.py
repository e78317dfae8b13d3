"""Checks on the single values of a contract file. `where` names the value in the message."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from parity_stubs.errors import ParityError, suggest


def table(value: Any, known: Collection[str], where: str) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise ParityError(f"{where} must be a table, not {value!r}.")
    for key in value:
        if key not in known:
            raise ParityError(f"{where} has the unknown key {key!r}. {suggest(key, known)}")
    return value


def number(value: Any, where: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= sys.float_info.max:
        raise ParityError(f"{where} must be a finite number that is not negative, not {value!r}.")
    return float(value)


def numbers(value: Any, known: Collection[str], where: str) -> dict[str, float]:
    return {name: number(item, f"{where}.{name}") for name, item in table(value, known, where).items()}


def choice(value: Any, known: Collection[str], where: str) -> str:
    if not isinstance(value, str) or value not in known:
        raise ParityError(f"{where} cannot be {value!r}. {suggest(str(value), known)}")
    return value


def names(value: Any, where: str) -> list[str]:
    """Take one name or a list of them."""
    listed = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name for name in listed):
        raise ParityError(f"{where} must be a name or a list of names, not {value!r}.")
    return listed
