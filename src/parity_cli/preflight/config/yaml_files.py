"""Reads one YAML file as OmegaConf does, and limits what its aliases may expand to."""

import inspect
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from parity_cli.preflight.config.omegaconf_import import OmegaConf, first_line
from parity_cli.preflight.document import MAX_DEPTH, MAX_VALUES
from parity_stubs.errors import ParityError
from parity_stubs.text import read_text

MAX_INCLUDES = 500

_HEADER = re.compile(r"(?:\s*#\s*@.*)*")
_PACKAGE = re.compile(r"@package +(\S+)")
_HEADER_CHARACTERS = 512  # Hydra looks no further


@dataclass(frozen=True)
class YamlFile:
    """`content` is unresolved, and lacks the `defaults`. `package` is from Hydra's `# @package` header."""

    path: Path
    content: Any
    defaults: Any
    package: str | None
    size: int


def read_yaml(path: Path) -> YamlFile:
    """Read a file. A table named `defaults` is an ordinary key, as in a config that is meant for OmegaConf alone."""
    text = read_text(path)
    try:
        size = _expanded_size(text, path)
        content = _load(text)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise ParityError(f"{path} is not valid YAML{line}: {cause}.") from None
    except ParityError:
        raise
    except Exception as error:  # PyYAML's constructors let KeyError, ValueError and others through
        raise ParityError(f"{path} is not a config that OmegaConf reads: {first_line(error)}.") from None
    defaults = []
    if isinstance(content, dict) and not isinstance(content.get("defaults", {}), dict):
        defaults = content.pop("defaults")
    return YamlFile(path, content, defaults, _header_package(text), size)


class IncludeCounter:
    """Holds the files that make up one config to the limits."""

    def __init__(self, primary: Path) -> None:
        self._primary = primary
        self._files = 0
        self._values = 0

    def add(self, file: YamlFile, ancestors: tuple[Path, ...]) -> None:
        """Count a file, which is included by way of `ancestors`."""
        if file.path.resolve() in [path.resolve() for path in ancestors]:
            raise ParityError(f"The defaults of {self._primary} go on without end: {file.path} includes itself.")
        self._files += 1
        self._values += file.size
        if self._files > MAX_INCLUDES or len(ancestors) > MAX_DEPTH:
            limit = f"{MAX_INCLUDES} files, or {MAX_DEPTH} levels of them"
            raise ParityError(f"The defaults of {self._primary} include more than the limit of {limit}.")
        if self._values > MAX_VALUES:
            raise ParityError(f"{self._primary} composes to more than the limit of {MAX_VALUES:,} values.")


def _load(text: str) -> Any:
    # OmegaConf 2.4 has a limit of its own, which is below ours.
    has_limit = "max_yaml_expanded_nodes" in inspect.signature(OmegaConf.load).parameters
    options: dict[str, Any] = {"max_yaml_expanded_nodes": None} if has_limit else {}
    return OmegaConf.to_container(OmegaConf.load(io.StringIO(text), **options))


def _header_package(text: str) -> str | None:
    header = _HEADER.match(text[:_HEADER_CHARACTERS])
    packages = _PACKAGE.findall(header[0]) if header else []
    return packages[-1] if packages else None


@dataclass
class _Extent:
    """How many values a YAML node holds, and in how many levels."""

    size: int
    height: int
    anchor: str | None = None


def _expanded_size(text: str, path: Path) -> int:
    """Return how many values the file holds with its aliases expanded. The parser's events expand nothing."""
    total = 0
    open_nodes = [_Extent(size=0, height=0)]
    anchors: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_Extent(size=1, height=1, anchor=event.anchor))
            total += 1
            finished = _Extent(size=0, height=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            finished = open_nodes.pop()
            anchors[finished.anchor] = finished
        elif isinstance(event, yaml.AliasEvent):
            if any(node.anchor == event.anchor for node in open_nodes):
                raise ParityError(f"In {path}, the alias *{event.anchor} contains itself.")
            finished = anchors.get(event.anchor, _Extent(size=1, height=0))
            total += finished.size
        elif isinstance(event, yaml.ScalarEvent):
            finished = _Extent(_scalar_size(event.value), height=0)
            anchors[event.anchor] = finished
            total += finished.size
        else:
            continue
        parent = open_nodes[-1]
        parent.size += finished.size
        parent.height = max(parent.height, finished.height + 1)
        if total > MAX_VALUES:
            raise ParityError(f"{path} holds more than the limit of {MAX_VALUES:,} values, with its aliases expanded.")
        if len(open_nodes) - 1 + finished.height > MAX_DEPTH:
            raise ParityError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
    return total


def _scalar_size(text: str) -> int:
    """A long scalar counts for more, as do the parts that are slow to parse: interpolations, and base 60 (1:2:3)."""
    return 1 + len(text) // 1000 + text.count("${") + text.count(":")
