"""A launcher's `KEY=VALUE` overrides, in Hydra's grammar whatever the config's format."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from parity_cli.preflight.document import MAX_DEPTH, Absent, Branch, Document, Key, Undecided, dotted
from parity_cli.preflight.spelling import hidden
from parity_cli.preflight.yaml_files import first_line, resolve
from parity_stubs.errors import ParityError

MAX_OVERRIDE_CHARACTERS = 10_000


def parse_overrides(texts: Sequence[str]) -> list[Override]:
    """Parse each `--set`. `paths[0].type` is taken for `paths.0.type`."""
    return [_parse(text) for text in texts]


def apply(override: Override, root: Any) -> tuple[Key, bool]:
    """Change `root`, an OmegaConf table or a plain one. Return the key, and whether it was there before."""
    document = Document(root, resolve)
    try:
        key = _locate(override.key_or_group, document)
        existed = document.has(key)
        _refuse_misuse(override, key, existed, document)
        if override.is_delete():
            del document.get(key[:-1]).node[key[-1]]
        elif isinstance(root, DictConfig):
            OmegaConf.update(root, override.key_or_group, override.value(), merge=True)
        else:
            _merge(root, key, override.value())
    except Undecided as problem:
        raise _refused(override, f"found {problem}") from None
    except OmegaConfBaseException as error:
        raise _refused(override, first_line(error)) from None
    return key, existed


def _parse(text: str) -> Override:
    name, equals, value = text.partition("=")
    name = re.sub(r"\[(\d+)\]", r".\1", name.strip())
    if len(text) > MAX_OVERRIDE_CHARACTERS or name.count(".") >= MAX_DEPTH:
        raise ParityError(
            f"--set {name[:80]} is past the limit of {MAX_OVERRIDE_CHARACTERS:,} characters or {MAX_DEPTH} levels."
        )
    try:
        override: Override = OverridesParser.create().parse_override(name + equals + value)
    except Exception:  # the parser also lets RecursionError and ValueError through
        raise ParityError(
            f"--set takes KEY=VALUE as Hydra reads it, and got {(name + equals + hidden(name, value))[:200]!r}. "
            """Quote a value that holds special characters: --set "KEY='VALUE'"."""
        ) from None
    if override.is_sweep_override():
        raise _refused(override, "that is a sweep over several runs. Write a list as [a,b], and quote a string")
    if override.is_hydra_override() and override.key_or_group == "hydra.searchpath":
        raise _refused(override, "the search path is read from the config alone")
    return override


def _locate(name: str, document: Document) -> Key:
    """Split a dotted key. A part is an index where the document has a list."""
    key: Key = ()
    for part in name.split("."):
        parent = document.get(key) if not key or document.has(key) else None
        if isinstance(parent, Branch) and parent.is_list and part.isdecimal():
            if int(part) not in parent.names:
                raise Absent(f"a list of {len(parent.names)}, which has no item {part}")
            key = (*key, int(part))
        else:
            key = (*key, part)
    return key


def _refuse_misuse(override: Override, key: Key, existed: bool, document: Document) -> None:
    if override.package is not None:
        raise _refused(override, "there is no such config group")
    if override.type is OverrideType.CHANGE and (alias := _alias_above(key, document)):
        raise _refused(override, f"{dotted(alias)} is an interpolation. Set the key that it points to")
    if override.is_delete() and not existed:
        raise _refused(override, "there is no such key to delete")
    if override.is_delete() and override.value() not in (None, document.whole(key) if override.value() else None):
        raise _refused(override, "the key to delete has another value")
    if override.is_add() and existed and not isinstance(override.value(), dict | list) and _is_filled(key, document):
        raise _refused(override, "the key is there already. Drop the '+', or write '++'")


def _alias_above(key: Key, document: Document) -> Key | None:
    for depth in range(1, len(key)):
        if not document.has(key[:depth]):
            break
        parent = document.get(key[: depth - 1]).node
        if OmegaConf.is_config(parent) and OmegaConf.is_interpolation(parent, key[depth - 1]):
            return key[:depth]
    return None


def _is_filled(key: Key, document: Document) -> bool:
    try:
        return document.get(key) is not None
    except Undecided:
        return False


def _merge(node: Any, key: Key, value: Any) -> None:
    name, *rest = key
    old = node.get(name) if isinstance(node, dict) else node[name]
    if rest:
        node[name] = {} if old is None else old
        _merge(node[name], tuple(rest), value)
    elif isinstance(old, dict) and isinstance(value, Mapping):
        for inner, item in value.items():
            _merge(old, (inner,), item)
    else:
        node[name] = value


def _refused(override: Override, why: str) -> ParityError:
    return ParityError(f"Cannot apply --set {override.get_key_element()}: {why}.")
