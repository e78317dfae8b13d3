"""A JSON manifest, as its rule's expressions see it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity_cli.preflight.config.loading import read_json
from parity_cli.preflight.document import Document, EvaluationError, Key

MAX_MANIFEST_BYTES = 16 << 20
CONFIG: Key = ("config",)


class Manifest(Document):
    """The manifest's own keys, with the run's config under `config`."""

    def __init__(self, path: Path, config: Document) -> None:
        super().__init__(read_json(path, MAX_MANIFEST_BYTES))
        self._config = config

    def get(self, key: Key) -> Any:
        return _in_config(self._config.get, key) if config_key(key) else super().get(key)

    def has(self, key: Key) -> bool:
        return bool(_in_config(self._config.has, key)) if config_key(key) else super().has(key)


def config_key(key: Key | None) -> Key | None:
    """Return the config's own key, where `key` leads into the config."""
    if key is None or len(key) < 2 or key[:1] != CONFIG:
        return None
    return key[1:]


def _in_config(read: Callable[[Key], Any], key: Key) -> Any:
    try:
        return read(key[1:])
    except EvaluationError as error:
        raise type(error)(str(error), CONFIG + (error.key or ())) from None
