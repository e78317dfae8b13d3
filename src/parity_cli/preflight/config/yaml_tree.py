"""A YAML config, with OmegaConf's interpolations and its `???`."""

import copy
import re
import warnings
from typing import Any

from parity_cli.preflight.config.omegaconf_import import (
    MissingMandatoryValue,
    OmegaConf,
    OmegaConfBaseException,
    first_line,
)
from parity_cli.preflight.config.resolvers import register_resolvers
from parity_cli.preflight.config.tree import Tree
from parity_cli.preflight.document import Container, Document, EvaluationError, Key, MissingValue, dotted, kind
from parity_stubs.errors import ParityError
from parity_stubs.text import MAX_TEXT_BYTES

MAX_INTERPOLATIONS = 200
MISSING = "???"

# The key in `${a.b}`, `${..a[0]}` or `${oc.select:a.b,1}`. Each leading dot goes up one level.
_REFERENCE = re.compile(
    r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?(?P<dots>\.*+)(?P<path>[^\s${}:,'"]++)(?!\s*:)"""
)


class _PastLimit(EvaluationError):
    """An interpolation is too large to resolve."""


class YamlTree(Tree):
    """Merges as OmegaConf does, and leaves each interpolation for OmegaConf to resolve when it is read."""

    def document(self) -> Document:
        register_resolvers()
        items: dict[tuple[int, str | int], Any] = {}  # by parent and name: many aliases may lead to one table

        def read_item(node: Any, key: Key) -> Any:
            item = id(node), key[-1]
            if item not in items:
                items[item] = self._resolve(node, key)
            return items[item]

        try:
            return Document(OmegaConf.create(self.root), read_item)
        except OmegaConfBaseException as error:
            raise ParityError(f"OmegaConf refuses the config as launched: {first_line(error)}.") from None

    def is_interpolation(self, key: Key) -> bool:
        value = self.written(key)
        return isinstance(value, str) and "${" in value

    def follow(self, key: Key) -> Key:
        return _References(self).follow((), key)

    def merge(self, key: Key, value: Any) -> None:
        if self.is_interpolation(key) and (isinstance(value, dict | list) or value == MISSING):
            self._copy_target(key)
        old = self.written(key)
        if {type(old), type(value)} == {dict, list}:
            raise EvaluationError(f"{kind(old)} at {dotted(key) or 'the top'}, which {kind(value)} cannot merge into")
        if value == MISSING and key[-1] in self.written(key[:-1]):
            return
        super().merge(key, value if isinstance(old, dict) else copy.deepcopy(value))

    def _copy_target(self, key: Key) -> None:
        """Replace an interpolation that leads to a table or a list with a copy of that."""
        try:
            target = self.document().get(key)
        except _PastLimit:
            raise
        except EvaluationError:
            return
        if isinstance(target, Container) and OmegaConf.is_config(target.node):
            self.set(key, OmegaConf.to_container(target.node))

    def _resolve(self, node: Any, key: Key) -> Any:
        target = (*self.follow(key[:-1]), key[-1])
        self.follow(target)  # raises past the limits, of which OmegaConf has none
        try:
            with warnings.catch_warnings(action="ignore"):
                return node[key[-1]]
        except MissingMandatoryValue:
            raise MissingValue("'???', which the launcher must fill in (give it with --set)") from None
        except (OmegaConfBaseException, RecursionError) as error:
            text = str(self.written(target))[:200]
            raise EvaluationError(
                f"{text!r}, which cannot be resolved: {first_line(error)} (give its value with --set)"
            ) from None


class _References:
    """Follows interpolations without expanding them. Thirty lines like `b: ${a}${a}` would never finish expanding."""

    def __init__(self, tree: YamlTree) -> None:
        self._tree = tree
        self._open: list[Key] = []
        self._interpolations = 0
        self._characters = 0

    def follow(self, start: Key, path: Key) -> Key:
        """Return the key that `path` leads to from `start`."""
        key = start
        for name in path:
            if isinstance(self._tree.written(key), list) and str(name).isdecimal():
                name = int(name)
            key = self._target((*key, name))
        return key

    def _target(self, key: Key) -> Key:
        """Return where `key` points if it is an alias, such as `${a.b}`, and otherwise `key`."""
        text = self._tree.written(key)
        if not isinstance(text, str) or key in self._open:  # OmegaConf reports a cycle itself
            return key
        self._count(text)
        self._open.append(key)
        target = key
        for reference in _REFERENCE.finditer(text):
            start = key[: -len(reference["dots"])] if reference["dots"] else ()
            found = self.follow(start, tuple(re.findall(r"[^.\[\]]+", reference["path"])))
            if reference.start() == 0 and isinstance(self._tree.written(found), dict | list):
                target = found
        self._open.pop()
        return target

    def _count(self, text: str) -> None:
        self._interpolations += text.count("${")
        self._characters += len(text)
        if self._interpolations > MAX_INTERPOLATIONS:
            raise _PastLimit(f"a value that takes more than the limit of {MAX_INTERPOLATIONS} interpolations")
        if self._characters > MAX_TEXT_BYTES:
            raise _PastLimit(f"a value that expands to more than the limit of {MAX_TEXT_BYTES >> 20} MiB")
