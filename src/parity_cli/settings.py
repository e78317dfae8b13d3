"""What to check: flags, over the environment, over `[tool.parity]` in pyproject.toml."""

import math
import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from parity_stubs.errors import ParityError, suggest
from parity_stubs.text import read_toml

VERSION = 1
MAX_SEEDS = 100_000
MAX_SECONDS = 7 * 24 * 3600

SOURCES = ("upstream_rev", "upstream_path", "recording")
_PATHS = ("upstream_path", "recording", "adapter_root", "trainer_config")
_NOT_BLANK = r"\S"

# An unset variable, as in --adapter "$ADAPTER", must not select the default.
Text = Annotated[str, msgspec.Meta(pattern=_NOT_BLANK)]


class _NotGiven(str):
    """A default that `is` can tell from the same text typed by the user."""


DEFAULT_TARGET = _NotGiven("prime-rl:default")


class WaiverSetting(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A range of an input, of `log_ratio` or of an option, in which the adapter differs on purpose."""

    quantity: str
    reason: Text
    min: float = -math.inf
    max: float = math.inf


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    """One check. Each field is the flag of the same name."""

    name: Text | None = None
    adapter: Text | None = None
    adapter_root: Text | None = None
    target: Text = DEFAULT_TARGET
    upstream_rev: Text | None = None
    upstream_repo: Text | None = None
    upstream_path: Text | None = None
    recording: Text | None = None
    set: dict[str, Any] = {}
    trainer_config: Text | None = None
    batch: tuple[Text, ...] = ()
    field: dict[str, str] = {}
    per_task: bool = False
    contract: Text = "default"
    dtype: tuple[str, ...] = ()
    seeds: Annotated[int, msgspec.Meta(ge=1, le=MAX_SEEDS)] | None = None
    device: Text = "cpu"
    python: Text | None = None
    timeout: Annotated[float, msgspec.Meta(gt=0, le=MAX_SECONDS)] | None = None
    memory_limit: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 8.0
    strict: bool = False
    waivers: tuple[WaiverSetting, ...] = ()


def load_settings(flags: Mapping[str, Any], only: str | None = None) -> list[Settings]:
    """Return the project's checks (one, if it lists none) with `flags` applied to each. `only` picks one by name."""
    given = {key: value for key, value in flags.items() if value not in (None, (), {}, []) and value is not False}
    file = find_pyproject()
    checks = _read_checks(file) if file else [{}]
    if only is not None:
        names = [str(check["name"]) for check in checks if "name" in check]
        if only not in names:
            raise ParityError(f"No check in [tool.parity] is named {only!r}. {suggest(only, names)}")
        checks = [check for check in checks if check.get("name") == only]
    return [from_flags(_overlay(check, given)) for check in checks]


def from_flags(flags: Mapping[str, Any]) -> Settings:
    """Return the check that `flags` alone describe."""
    return _convert(flags, "the flags")


def find_pyproject() -> Path | None:
    """Return the nearest pyproject.toml with `[tool.parity]`, looking no higher than the repository's root."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if file.is_file() and own_table(file) is not None:
            return file
        if (folder / ".git").exists():
            break
    return None


def own_table(file: Path) -> dict[str, Any] | None:
    """Return `[tool.parity]`, with '_' in its keys. A misspelt heading is an error: ignored, it would void the gate."""
    document = read_toml(file)
    nested = [(outer, inner) for outer, table in document.items() if isinstance(table, dict) for inner in table]
    for heading in (*document, *(f"{outer}.{inner}" for outer, inner in nested)):
        if heading != "tool.parity" and re.fullmatch(r"(tools?\.)?parity([-_](rl|cli))?", heading, re.IGNORECASE):
            raise ParityError(f"{file} has a table [{heading}], which parity does not read. Name it [tool.parity].")
    return _table(document["tool"]["parity"], f"[tool.parity] in {file}") if ("tool", "parity") in nested else None


def _read_checks(file: Path) -> list[dict[str, Any]]:
    where = f"[tool.parity] in {file}"
    shared = own_table(file) or {}
    if (version := shared.pop("version", VERSION)) != VERSION:
        remedy = "Upgrade parity" if isinstance(version, int) and version > VERSION else f"Write version = {VERSION}"
        raise ParityError(f"{where} has version {version!r}, and this parity reads version {VERSION}. {remedy}.")
    listed = shared.pop("checks", [{}])
    if not isinstance(listed, list) or not listed:
        raise ParityError(f"In {where}, checks must be one or more [[tool.parity.checks]] tables.")
    checks = [_overlay(shared, _table(check, where)) for check in listed]
    names = Counter(_convert(check, where).name for check in checks)
    if repeated := [name for name, count in names.items() if name is not None and count > 1]:
        raise ParityError(f"Several checks in {where} are named {repeated[0]!r}. Give each a name of its own.")
    return [_anchored(check, file.parent) for check in checks]


def _table(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ParityError(f"{where} must be a table, not {value!r}.")
    table = {key.replace("-", "_"): item for key, item in value.items()}
    if len(table) < len(value):
        raise ParityError(f"{where} gives a setting twice, once with '-' and once with '_'. Keep one.")
    return table


def _overlay(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Lay `over` on `base`. A new upstream replaces the old one, whichever kind each is."""
    merged = {key: value for key, value in base.items() if key not in SOURCES or over.keys().isdisjoint(SOURCES)}
    if "trainer_config" in over:  # it names an adapter, which beats one from a lower level
        merged.pop("adapter", None)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if both_tables else value
    return merged


def _convert(check: Mapping[str, Any], where: str) -> Settings:
    known = [name.replace("_", "-") for name in Settings.__struct_fields__]
    dashed = {key.replace("_", "-"): value for key, value in check.items()}
    if unknown := [key for key in dashed if key not in known]:
        raise ParityError(f"Unknown setting {unknown[0]!r} in {where}. {suggest(unknown[0], [*known, 'checks'])}")
    if len(sources := [key.replace("_", "-") for key in SOURCES if key in check]) > 1:
        raise ParityError(f"Found both {sources[0]} and {sources[1]} in {where}. Give one upstream.")
    try:
        return msgspec.convert(dashed, Settings)
    except msgspec.ValidationError as error:
        reason = str(error).replace("$.", "").replace(f"`str` matching regex {_NOT_BLANK!r}", "text that is not empty")
        raise ParityError(f"Bad value in {where}: {reason}.") from None


def _anchored(check: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Take the file's relative paths from its own folder, wherever the command runs."""
    base = "" if folder == Path.cwd() else str(folder)

    def anchor(path: str) -> str:
        return os.path.join(base, os.path.expanduser(path))

    anchored = {**check, **{key: anchor(check[key]) for key in _PATHS if key in check}}
    anchored["batch"] = [anchor(file) for file in check.get("batch", ())]
    for key in ("contract", "upstream_repo", "python"):  # each may be a name instead of a path
        if key in check and os.path.exists(anchor(check[key])):
            anchored[key] = anchor(check[key])
    if base:
        anchored.setdefault("adapter_root", base)
    return anchored
