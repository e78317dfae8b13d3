"""Parses a launcher's `KEY=VALUE` override, in Hydra's grammar whatever the config's format.

Hydra's own parser needs antlr 4.9, which cannot be installed beside prime-rl. Tests compare this one with it.
"""

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from parity_cli.preflight.document import MAX_DEPTH
from parity_cli.preflight.formatting import mask_secrets
from parity_stubs.errors import ParityError

MAX_CHARACTERS = 10_000

_KEY = re.compile(r"(?P<action>\+\+|\+|~|)(?P<key>[\w$-]+(?:[./][\w$-]+)*)(?:@(?P<package>[\w$.-]*))?", re.ASCII)
_ESCAPE = r"\\[\\()\[\]{}:=, \t]"
_WORD = rf"(?:{_ESCAPE}|[\w/\\+.$%*@?|-])"
_UNQUOTED_PART = rf"(?:\$\{{[^}}]+\}}|{_WORD}|:[ \t]*)"
_UNQUOTED = rf"{_UNQUOTED_PART}(?:[ \t]*{_UNQUOTED_PART})*"
_TABLE_KEY = rf"{_WORD}(?:[ \t]*{_WORD})*"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_DIGITS = r"\d(?:_?\d)*"
_WHOLE = r"(?:0|[1-9](?:_?\d)*)"  # with a leading zero, as in 007, it is a string
_INTEGER = re.compile(rf"[+-]?{_WHOLE}")
_FLOAT = re.compile(rf"[+-]?(?:(?:{_WHOLE}\.?|{_WHOLE}?\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE)
_LITERALS = {"true": True, "false": False, "null": None}
_SWEEP_FUNCTIONS = ("choice", "range", "interval", "glob", "tag", "sort", "shuffle")


class Action(Enum):
    """What an override does, by its prefix."""

    CHANGE = ""
    ADD = "+"
    ADD_OR_CHANGE = "++"
    DELETE = "~"


@dataclass(frozen=True, eq=False)
class Override:
    """`key` is a dotted key, or a config group. Only a group takes a `package`, as in `model@actor=large`."""

    action: Action
    key: str
    package: str | None
    value: Any

    @property
    def target(self) -> str:
        return self.key if self.package is None else f"{self.key}@{self.package}"

    @property
    def configures_hydra(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))

    def refusal(self, why: str) -> ParityError:
        return ParityError(f"Cannot apply --set {self.action.value}{self.target}: {why}.")


def parse_override(text: str) -> Override:
    """Parse one `--set`. `paths[0].type` is taken for `paths.0.type`."""
    name, equals, value = text.partition("=")
    name = re.sub(r"\[(\d+)\]", r".\1", name.strip())
    if len(text) > MAX_CHARACTERS or name.count(".") >= MAX_DEPTH:
        raise ParityError(
            f"--set {name[:80]} is past the limit of {MAX_CHARACTERS:,} characters or {MAX_DEPTH} levels."
        )
    try:
        match = _KEY.fullmatch(name)
        if not match or not (equals or match["action"] == Action.DELETE.value):
            raise ValueError
        parsed = _ValueParser(value).parse() if equals else None
    except _Sweep:
        raise ParityError(
            f"Cannot apply --set {name}: that is a sweep over several runs. Write a list as [a,b], and quote a string."
        ) from None
    except (ValueError, OverflowError):
        shown = name + equals + mask_secrets(name, value)
        raise ParityError(
            f"--set takes KEY=VALUE as Hydra reads it, and got {shown[:200]!r}. "
            """Quote a value that holds special characters: --set "KEY='VALUE'"."""
        ) from None
    return Override(Action(match["action"]), match["key"], match["package"], parsed)


class _Sweep(Exception):
    """The value names several runs."""


class _ValueParser:
    """Parses the text after `=`, and raises `ValueError` where Hydra would refuse it."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0

    def parse(self) -> Any:
        if self._take(r"\Z") is not None:
            return ""
        value = self._element(depth=0)
        if self._take(","):
            raise _Sweep
        self._expect(r"\Z")
        return value

    def _element(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError
        if self._take(r"\["):
            return self._list(depth + 1)
        if self._take(r"\{"):
            return self._table(depth + 1)
        if quoted := self._take(_QUOTED):
            return _unquote(quoted)
        text = self._expect(_UNQUOTED)
        if not self._take(r"\("):
            return _scalar(text)
        if text in _SWEEP_FUNCTIONS:
            raise _Sweep
        argument = self._element(depth + 1)
        self._expect(r"\)")
        return _cast(text, argument)

    def _list(self, depth: int) -> list[Any]:
        items: list[Any] = []
        while not self._take(r"\]"):
            if items:
                self._expect(",")
            items.append(self._element(depth))
        return items

    def _table(self, depth: int) -> dict[Any, Any]:
        table: dict[Any, Any] = {}
        while not self._take(r"\}"):
            if table:
                self._expect(",")
            name = _scalar(self._expect(_TABLE_KEY))
            self._expect(":")
            table[name] = self._element(depth)
        return table

    def _take(self, pattern: str) -> str | None:
        """Consume and return the next token, if it matches `pattern`."""
        match = re.compile(rf"[ \t]*({pattern})", re.ASCII | re.DOTALL).match(self._text, self._position)
        if match is None:
            return None
        self._position = match.end()
        return match[1]

    def _expect(self, pattern: str) -> str:
        token = self._take(pattern)
        if token is None:
            raise ValueError
        return token


def _scalar(text: str) -> Any:
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return re.sub(_ESCAPE, lambda escape: escape[0][1], text)


def _unquote(quoted: str) -> str:
    """Remove the quotes. Backslashes are escapes only directly before a quote of that kind."""
    quote = quoted[0]
    unescaped = re.sub(rf"(\\++){quote}", lambda run: "\\" * (len(run[1]) // 2) + quote, quoted[1:])
    return unescaped[:-1]


def _cast(function: str, value: Any) -> Any:
    """Apply Hydra's `int(...)`, `float(...)`, `str(...)` or `bool(...)`."""
    match function, value:
        case _, None:
            raise ValueError
        case _, list():
            return [_cast(function, item) for item in value]
        case _, dict():
            return {name: _cast(function, item) for name, item in value.items()}
        case "int", _:
            return int(value)
        case "float", _:
            return float(value)
        case "str", _:
            return str(value).lower() if isinstance(value, bool) else str(value)
        case "bool", int() | float():
            return bool(value)
        case "bool", str() if value.lower() in ("true", "false"):
            return value.lower() == "true"
    raise ValueError
