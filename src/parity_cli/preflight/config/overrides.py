"""Applies a launcher's override to a config, as Hydra does."""

from dataclasses import dataclass

from parity_cli.preflight.config.override_syntax import Action, Override
from parity_cli.preflight.config.tree import Tree
from parity_cli.preflight.document import EvaluationError, Key, MissingValue, dotted, kind


@dataclass(frozen=True)
class AppliedOverride:
    """`is_unknown` is true where an absent key was set with no `+`, which may well be a typo."""

    key: Key
    is_unknown: bool


def apply_override(override: Override, tree: Tree) -> AppliedOverride:
    """Change `tree`."""
    if override.package is not None:
        raise override.refusal(f"there is no such config group. Drop '@{override.package}' to set a key")
    try:
        key = _split_key(override, tree)
        if override.action is Action.DELETE:
            _delete(override, key, tree)
            return AppliedOverride(key, is_unknown=False)
        existed = _has(tree, key)
        _check_assignment(override, key, tree)
        if isinstance(override.value, dict | list) and not tree.is_interpolation(key):
            tree.merge(key, override.value)
        else:
            tree.set(key, override.value)
    except EvaluationError as error:
        raise override.refusal(f"found {error}") from None
    return AppliedOverride(key, is_unknown=override.action is Action.CHANGE and not existed)


def _split_key(override: Override, tree: Tree) -> Key:
    """Split a dotted key. A part is an index where the config has a list."""
    key: Key = ()
    for part in override.key.split("."):
        parent = tree.written(tree.follow(key))
        if isinstance(parent, list):
            if not part.isdecimal() or int(part) >= len(parent):
                raise override.refusal(f"{dotted(key)} is a list of {len(parent)}, which has no item {part}")
            key = (*key, int(part))
        elif parent is None or isinstance(parent, dict):
            key = (*key, part)
        else:
            raise override.refusal(f"{dotted(key)} is {kind(parent)}, which has no keys")
    return key


def _has(tree: Tree, key: Key) -> bool:
    parent = tree.written(tree.follow(key[:-1]))
    return isinstance(parent, list) or (isinstance(parent, dict) and key[-1] in parent)


def _delete(override: Override, key: Key, tree: Tree) -> None:
    if not _has(tree, key):
        raise override.refusal("there is no such key to delete. Check its spelling")
    if override.value is not None and override.value != tree.document().resolve(key):
        raise override.refusal(f"the key to delete has another value. Write ~{override.key} to delete it anyway")
    del tree.written(tree.follow(key[:-1]))[key[-1]]


def _check_assignment(override: Override, key: Key, tree: Tree) -> None:
    """Refuse what Hydra would."""
    if override.action is Action.CHANGE:
        for depth in range(1, len(key)):
            if tree.is_interpolation(key[:depth]):
                raise override.refusal(f"{dotted(key[:depth])} is an interpolation. Set the key that it points to")
    if override.action is Action.ADD and not isinstance(override.value, dict | list) and _has_value(tree, key):
        raise override.refusal("the key is there already. Drop the '+', or write '++'")


def _has_value(tree: Tree, key: Key) -> bool:
    try:
        return _has(tree, key) and tree.document().get(key) is not None
    except MissingValue:
        return False
    except EvaluationError:  # an interpolation that does not resolve here
        return True
