"""A config while it is being put together."""

from typing import Any

from parity_cli.preflight.document import Document, Key


class Tree:
    """Plain dicts and lists, in which a string is only a string. `YamlTree` adds OmegaConf's meanings."""

    def __init__(self, root: dict[Any, Any]) -> None:
        self.root = root

    def document(self) -> Document:
        """Return the tree as it stands, for reading. The document does not follow later changes."""
        return Document(self.root)

    def written(self, key: Key) -> Any:
        """Return what is written at `key`, unresolved, or None where nothing is."""
        node: Any = self.root
        for name in key:
            if isinstance(node, dict):
                node = node.get(name)
            elif isinstance(node, list) and isinstance(name, int) and 0 <= name < len(node):
                node = node[name]
            else:
                return None
        return node

    def is_interpolation(self, key: Key) -> bool:
        return False

    def follow(self, key: Key) -> Key:
        """Return the key at which the value of `key` is written."""
        return key

    def set(self, key: Key, value: Any) -> None:
        """Put `value` at `key`, and make the tables above it."""
        for depth in range(1, len(key)):
            if not isinstance(self.written(key[:depth]), dict | list):
                self.written(key[: depth - 1])[key[depth - 1]] = {}
        self.written(key[:-1])[key[-1]] = value

    def merge(self, key: Key, value: Any) -> None:
        """Merge a table into the table at `key`. Any other value takes the place of what is there."""
        if isinstance(value, dict) and isinstance(self.written(key), dict):
            for name, item in value.items():
                self.merge((*key, name), item)
        else:
            self.set(key, value)
