"""Loads a config as its trainer would: YAML through Hydra and OmegaConf, TOML or JSON."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity_cli.preflight.document import MAX_DEPTH, MAX_VALUES, Document, Key
from parity_stubs.errors import ParityError
from parity_stubs.text import MAX_TEXT_BYTES, read_text, read_toml


@dataclass(frozen=True)
class Config:
    """A config before and after the overrides. `invented` are the absent keys that were set with no `+`."""

    path: Path
    configured: Document
    effective: Document
    overridden: Sequence[Key] = ()
    invented: Sequence[Key] = ()
    is_yaml: bool = False


def load_config(path: Path, overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None) -> Config:
    """Read `path` and apply `overrides`. `defaults` gives the values of absent keys. Nothing is resolved yet."""
    if not path.is_file():
        raise ParityError(f"The config {path} {'is not a file' if path.exists() else 'does not exist'}.")
    match path.suffix.lower():
        case ".yaml" | ".yml":
            return _load_yaml(path, overrides, defaults)
        case ".toml":
            root = _shallow_enough(read_toml(path), path)
        case ".json":
            root = read_json(path, MAX_TEXT_BYTES)
        case other:
            raise ParityError(f"A config's name must end in .yaml, .yml, .toml or .json, and {path} ends in {other!r}.")
    if not isinstance(root, dict):
        raise ParityError(f"{path} must hold a table of keys at the top.")
    configured = Document(root, defaults=defaults)
    if not overrides:
        return Config(path, configured, configured)

    from parity_cli.preflight.overrides import parse_overrides

    changed = copy.deepcopy(root)
    keys = _apply(parse_overrides(overrides), changed)
    return Config(path, configured, Document(changed, defaults=defaults), *keys)


def read_json(path: Path, limit: int) -> Any:
    """Return a JSON file's content. A repeated key is refused, since readers differ on which one counts."""
    try:
        return _shallow_enough(json.loads(read_text(path, limit), object_pairs_hook=_without_repeats), path)
    except ValueError as error:
        raise ParityError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(path) from None


def _load_yaml(path: Path, overrides: Sequence[str], defaults: Mapping[str, Any] | None) -> Config:
    from hydra.core.utils import setup_globals
    from omegaconf.errors import OmegaConfBaseException

    from parity_cli.preflight.yaml_files import bounded_interpolation

    setup_globals()  # Hydra's resolvers, such as ${now:...}
    try:
        with bounded_interpolation(MAX_VALUES):  # merging resolves what it merges into
            return _compose(path, overrides, defaults)
    except OmegaConfBaseException as error:
        raise ParityError(f"Hydra cannot compose {path}: {error}.") from None


def _compose(path: Path, overrides: Sequence[str], defaults: Mapping[str, Any] | None) -> Config:
    from parity_cli.preflight.composition import Composer
    from parity_cli.preflight.overrides import parse_overrides
    from parity_cli.preflight.yaml_files import resolve

    composer = Composer(path)
    if not overrides:
        configured = Document(composer.compose()[0], resolve, defaults)
        return Config(path, configured, configured, is_yaml=True)
    changed, values = composer.compose([one for one in parse_overrides(overrides) if not one.is_hydra_override()])
    keys = _apply(values, changed)
    try:
        configured = Document(composer.compose()[0], resolve, defaults)
    except ParityError:  # a group that is `???` until the launcher chooses its option
        configured = Document("nothing can be said of any key")
    return Config(path, configured, Document(changed, resolve, defaults), *keys, is_yaml=True)


def _apply(overrides: Sequence[Any], root: Any) -> tuple[list[Key], list[Key]]:
    from parity_cli.preflight.overrides import apply

    overridden, invented = [], []
    for override in overrides:
        key, existed = apply(override, root)
        overridden.append(key)
        if not (existed or override.is_add() or override.is_force_add()):
            invented.append(key)
    return overridden, invented


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for name, value in pairs:
        if name in table:
            raise ValueError(f"the key {name!r} is given twice")
        table[name] = value
    return table


def _shallow_enough(root: Any, path: Path) -> Any:
    level = [root]
    for _ in range(MAX_DEPTH + 1):
        nodes = [node for node in level if isinstance(node, dict | list)]
        if not nodes:
            return root
        level = [item for node in nodes for item in (node.values() if isinstance(node, dict) else node)]
    raise _too_deep(path)


def _too_deep(path: Path) -> ParityError:
    return ParityError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
