"""A config or a manifest, read one key at a time, so that only the keys that rules use are resolved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from enum import Enum
from pathlib import PurePath
from typing import Any

MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_INTEGER_BITS = 1024
MAX_NAMES_COMPARED = 200  # when looking for the key that was meant

NULL = "null"
BOOLEAN = "a boolean"
NUMBER = "a number"
STRING = "a string"
LIST = "a list"
TABLE = "a table"

Key = tuple[str | int, ...]


def dotted(key: Key) -> str:
    """Write a key as a launcher's override does: `data.paths.0.type`."""
    return ".".join(map(str, key))


class EvaluationError(Exception):
    """A rule cannot be evaluated. That is a finding, never a pass. The message says what was found instead."""

    def __init__(self, found: str, key: Key | None = None) -> None:
        super().__init__(found)
        self.key = key


class MissingKey(EvaluationError):
    """There is no such key."""


class MissingValue(EvaluationError):
    """OmegaConf's `???`: the key is written, and has no value yet."""


class Presence(Enum):
    """All that is known of a key whose value was left unresolved."""

    PRESENT = "present"
    ABSENT = "absent"


@dataclass(frozen=True)
class Container:
    """A list or a table whose items are not yet resolved."""

    is_list: bool
    names: Sequence[str | int]
    node: Any = field(compare=False, repr=False)


def _plain_item(node: Any, key: Key) -> Any:
    return node[key[-1]]


class Document:
    """Nested lists and tables. `read_item(node, key)` returns the item at `key` from its parent, `node`."""

    def __init__(
        self,
        root: Any,
        read_item: Callable[[Any, Key], Any] = _plain_item,
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self._root = root
        self._read_item = read_item
        self._defaults = defaults or {}
        self._items: dict[Key, Any] = {(): _wrap(root)}
        self._resolved: dict[Key, Any] = {}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Document":
        """Return this document with values for absent keys, which `defaults` gives by dotted key."""
        return Document(self._root, self._read_item, defaults)

    def get(self, key: Key) -> Any:
        """Return the scalar or the `Container` at `key`, or else its default."""
        try:
            return self._get(key, key)
        except MissingKey:
            if dotted(key) not in self._defaults:
                raise
            return self._defaults[dotted(key)]

    def has(self, key: Key) -> bool:
        """Tell whether the document itself holds `key`, whether or not its value resolves."""
        try:
            self._find_in_parent(key, key)
        except MissingKey:
            return False
        return True

    def resolve(self, key: Key) -> Any:
        """Return the value at `key` as plain lists and dicts, with every item resolved."""
        size = 0

        def build(at: Key) -> Any:
            nonlocal size
            size += 1
            if size > MAX_VALUES or len(at) > MAX_DEPTH:
                raise EvaluationError(f"more than the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels", key)
            value = self.get(at)
            if not isinstance(value, Container):
                return value
            items = {name: build((*at, name)) for name in value.names}
            return list(items.values()) if value.is_list else items

        if key not in self._resolved:
            self._resolved[key] = build(key)
        return self._resolved[key]

    def _get(self, key: Key, wanted: Key) -> Any:
        """Return the item at `key`, which is `wanted` or a table on the way to it."""
        if key not in self._items:
            parent, name = self._find_in_parent(key, wanted)
            try:
                self._items[key] = _wrap(self._read_item(parent.node, (*key[:-1], name)))
            except EvaluationError as error:
                raise type(error)(str(error), key) from None
        return self._items[key]

    def _find_in_parent(self, key: Key, wanted: Key) -> tuple[Container, str | int]:
        above, name = key[:-1], key[-1]
        parent = self._get(above, wanted)
        if parent is None:
            raise MissingKey(f"no such key ({dotted(above)} is null)", wanted)
        if not isinstance(parent, Container):
            raise EvaluationError(f"{kind(parent)} at {dotted(above)}, which has no keys", above)
        if parent.is_list and isinstance(name, str):
            raise EvaluationError(f"a list at {dotted(above) or 'the top'}, which has no key {name!r}", above)
        if name in parent.names:
            return parent, name
        if parent.is_list:
            if isinstance(name, int) and -len(parent.names) <= name < 0:
                return parent, name + len(parent.names)
            raise MissingKey("no such key", wanted)
        siblings = [str(sibling) for sibling in parent.names[:MAX_NAMES_COMPARED]]
        if near := get_close_matches(str(name), siblings, n=1, cutoff=0.8):
            raise MissingKey(f"no such key (did you mean {dotted((*above, near[0]))}?)", wanted)
        raise MissingKey("no such key", wanted)


def kind(value: Any) -> str:
    """Name a value's type. Integers and floats are one type, and a boolean is not a number."""
    match value:
        case None:
            return NULL
        case bool():
            return BOOLEAN
        case int() | float():
            return NUMBER
        case str():
            return STRING
        case Container():
            return LIST if value.is_list else TABLE
        case list() | tuple():
            return LIST
        case dict():
            return TABLE
    return f"a {type(value).__name__}"


def _wrap(value: Any) -> Any:
    """Return a `Container` for a list or a table, and a scalar as it is."""
    if isinstance(value, Mapping):
        return Container(is_list=False, names=tuple(value), node=value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return Container(is_list=True, names=range(len(value)), node=value)
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise EvaluationError(f"an integer of more than {MAX_INTEGER_BITS} bits")
    return str(value) if isinstance(value, PurePath) else value
