"""A config or a manifest, read one key at a time, so that only the keys that rules use are resolved."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum
from pathlib import PurePath
from typing import Any

MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_INTEGER_BITS = 1024

Key = tuple[str | int, ...]


def dotted(key: Key) -> str:
    """Spell a key as a launcher's override does: `data.paths.0.type`."""
    return ".".join(map(str, key))


class Undecided(Exception):
    """A rule cannot be evaluated. That is a finding, never a pass. The message says what was found instead."""

    def __init__(self, found: str, key: Key | None = None) -> None:
        super().__init__(found)
        self.key = key


class Absent(Undecided):
    """There is no such key."""


class Unfilled(Undecided):
    """OmegaConf's `???`: the key is written, and has no value yet."""


class Presence(Enum):
    """All that is known of a key whose value was left unresolved."""

    PRESENT = "present"
    ABSENT = "absent"


@dataclass(frozen=True)
class Branch:
    """A list or a table whose items are not yet resolved."""

    is_list: bool
    names: Sequence[str | int]
    node: Any = field(compare=False, repr=False)


class Document:
    """`root` holds lists and tables, and `child(node, name)` resolves one item or raises `Undecided`."""

    def __init__(
        self,
        root: Any,
        child: Callable[[Any, Any], Any] = operator.getitem,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._child = child
        self._defaults = defaults or {}
        self._known: dict[Key, Any] = {(): _shallow(root)}
        self._built: dict[Key, Any] = {}

    def get(self, key: Key) -> Any:
        """Return the scalar or the `Branch` at `key`, or else the default that the rules state for it."""
        try:
            return self._get(key, key)
        except Absent:
            if dotted(key) not in self._defaults:
                raise
            return self._defaults[dotted(key)]

    def has(self, key: Key) -> bool:
        """Tell whether the document itself holds `key`, whether or not its value resolves."""
        try:
            self._name_in_parent(key, key)
        except Absent:
            return False
        return True

    def whole(self, key: Key) -> Any:
        """Return the value at `key` as plain lists and dicts, all resolved."""
        left = MAX_VALUES

        def build(at: Key) -> Any:
            nonlocal left
            left -= 1
            if left < 0 or len(at) > MAX_DEPTH:
                raise Undecided(f"more than the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels", key)
            value = self.get(at)
            if not isinstance(value, Branch):
                return value
            items = {name: build((*at, name)) for name in value.names}
            return list(items.values()) if value.is_list else items

        if key not in self._built:
            self._built[key] = build(key)
        return self._built[key]

    def _get(self, key: Key, wanted: Key) -> Any:
        if key not in self._known:
            parent, name = self._name_in_parent(key, wanted)
            try:
                self._known[key] = _shallow(self._child(parent.node, name))
            except Undecided as problem:
                raise type(problem)(str(problem), key) from None
        return self._known[key]

    def _name_in_parent(self, key: Key, wanted: Key) -> tuple[Branch, str | int]:
        above, name = key[:-1], key[-1]
        parent = self._get(above, wanted)
        if parent is None:
            raise Absent(f"no such key ({dotted(above)} is null)", wanted)
        if not isinstance(parent, Branch):
            raise Undecided(f"{kind(parent)} at {dotted(above)}, which has no keys", above)
        if parent.is_list and isinstance(name, str):
            raise Undecided(f"a list at {dotted(above) or 'the top'}, which has no key {name!r}", above)
        if name in parent.names:
            return parent, name
        if isinstance(name, int) and parent.is_list and -len(parent.names) <= name < 0:
            return parent, name + len(parent.names)
        near = [] if parent.is_list else get_close_matches(str(name), [*map(str, parent.names[:200])], 1, 0.8)
        raise Absent(f"no such key (did you mean {dotted((*above, near[0]))}?)" if near else "no such key", wanted)


def kind(value: Any) -> str:
    """Name a value's type. Integers and floats are one type, and a boolean is not a number."""
    match value:
        case None:
            return "null"
        case bool():
            return "a boolean"
        case int() | float():
            return "a number"
        case str():
            return "a string"
        case Branch():
            return "a list" if value.is_list else "a table"
        case list() | tuple():
            return "a list"
        case dict():
            return "a table"
    return f"a {type(value).__name__}"


def _shallow(value: Any) -> Any:
    if isinstance(value, Mapping):
        return Branch(False, tuple(value), value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return Branch(True, range(len(value)), value)
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise Undecided(f"an integer of more than {MAX_INTEGER_BITS} bits")
    return str(value) if isinstance(value, PurePath) else value
