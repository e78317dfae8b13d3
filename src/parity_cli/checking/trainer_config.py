"""Takes the adapter and its kwargs from a prime-rl config."""

from pathlib import Path
from typing import Any

from parity_stubs.errors import ParityError
from parity_stubs.text import read_toml

_KEYS = {"type", "import_path", "kwargs"}


def read_trainer_config(path: Path) -> tuple[str, dict[str, Any]]:
    document = read_toml(path)
    trainer = document.get("trainer")
    tables = [table for owner in (trainer, document) if isinstance(owner, dict) and (table := owner.get("loss"))]
    if len(tables) != 1:
        raise ParityError(f"{path} must have one loss table, [trainer.loss] or [loss], and has {len(tables)}.")
    if not isinstance(table := tables[0], dict):
        raise ParityError(f"In {path}, loss must be a table; found {table!r}.")
    for key in table.keys() - _KEYS:
        if (meant := key.lower().replace("-", "_")) in _KEYS:
            raise ParityError(f"In {path}, the loss table has the key {key}. Write it as {meant}.")
    if table.get("type") != "custom":
        kind = table.get("type", "default")
        raise ParityError(f'In {path}, the loss has type {kind!r}. Only type = "custom" names an adapter to check.')
    if stray := sorted(table.keys() - _KEYS):
        raise ParityError(f"In {path}, {stray[0]} would never reach a custom loss. Move it under its kwargs table.")
    spec, kwargs = table.get("import_path"), table.get("kwargs", {})
    if not isinstance(spec, str) or "." not in spec or not all(part.isidentifier() for part in spec.split(".")):
        raise ParityError(f"In {path}, import_path must be dotted, as in my_module.my_loss; found {spec!r}.")
    if not isinstance(kwargs, dict):
        raise ParityError(f"In {path}, kwargs must be a table; found {kwargs!r}.")
    return spec, kwargs
