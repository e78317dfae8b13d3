"""Reads YAML as OmegaConf does, and bounds what its aliases and interpolations may expand to."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from omegaconf import Container, DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from parity_cli.preflight.document import MAX_DEPTH, MAX_VALUES, Undecided
from parity_stubs.errors import ParityError
from parity_stubs.text import MAX_TEXT_BYTES

MAX_INTERPOLATIONS = 200


def parse_yaml(text: str, path: Path) -> tuple[DictConfig | ListConfig, int]:
    """Return the file's unresolved content, and how many values it holds once its aliases are expanded."""
    try:
        size = _expanded_size(text, path)
        return OmegaConf.load(io.StringIO(text)), size
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ParityError(f"{path} is not valid YAML{line}: {error.problem}.") from None
    except ParityError:
        raise
    except Exception as error:  # PyYAML's constructors let KeyError, ValueError and others through
        raise ParityError(f"{path} is not a config that OmegaConf reads: {first_line(error)}.") from None


def resolve(node: Any, name: str | int) -> Any:
    """Return one item of an OmegaConf list or table, with its interpolation resolved."""
    try:
        with _bounded_interpolation(), warnings.catch_warnings(action="ignore"):
            return node[name]
    except MissingMandatoryValue:
        raise Undecided("'???', which the launcher must fill in (give it with --set)") from None
    except (OmegaConfBaseException, RecursionError) as error:
        written = OmegaConf.to_container(node, resolve=False)[name] if OmegaConf.is_config(node) else None  # type: ignore[index]
        raise Undecided(f"{str(written)[:200]!r}, which cannot be resolved: {first_line(error)}") from None


def first_line(error: BaseException) -> str:
    """Return an OmegaConf error's cause, less its wrappers and the lines that locate it."""
    line = str(error).strip().partition("\n")[0].rpartition("while resolving interpolation: ")[2]
    return line.strip('"').rstrip(".")[:300] or type(error).__name__


def _expanded_size(text: str, path: Path) -> int:
    """Count from the parser's events, which expand nothing."""
    total = 0
    open_nodes: list[tuple[str | None, int]] = []  # the anchor, and the total before the node
    heights = [0]
    anchors: dict[str | None, tuple[int, int]] = {}  # size and height
    for event in yaml.parse(text, yaml.SafeLoader):
        size, height = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            heights.append(0)
            size = 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            height = heights.pop() + 1
            anchors[anchor] = total - before, height
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise ParityError(f"In {path}, the alias *{event.anchor} contains itself.")
            size, height = anchors.get(event.anchor, (1, 0))
        elif isinstance(event, yaml.ScalarEvent):
            size = 1 + len(event.value) // 1000
            anchors[event.anchor] = size, 0
        total += size
        heights[-1] = max(heights[-1], height)
        if total > MAX_VALUES:
            raise ParityError(f"{path} holds more than the limit of {MAX_VALUES:,} values, with its aliases expanded.")
        if len(open_nodes) + height > MAX_DEPTH:
            raise ParityError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
    return total


@contextmanager
def _bounded_interpolation() -> Iterator[None]:
    """OmegaConf caches nothing and has no limit, so thirty lines like `b: ${a}${a}` would never finish."""
    unbounded = Container.resolve_parse_tree
    steps = 0

    def bounded(*args: Any, **kwargs: Any) -> Any:
        nonlocal steps
        steps += 1
        if steps > MAX_INTERPOLATIONS:
            raise OmegaConfBaseException(f"it takes more than the limit of {MAX_INTERPOLATIONS} interpolations")
        value = unbounded(*args, **kwargs)
        if isinstance(value, str) and len(value) > MAX_TEXT_BYTES:
            raise OmegaConfBaseException(f"it expands to more than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return value

    Container.resolve_parse_tree = bounded  # type: ignore[method-assign]
    try:
        yield
    finally:
        Container.resolve_parse_tree = unbounded  # type: ignore[method-assign]
