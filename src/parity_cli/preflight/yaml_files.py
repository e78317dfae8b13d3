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

from parity_cli.preflight.document import MAX_DEPTH, MAX_VALUES, Undecided, Unfilled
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
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ParityError(f"{path} is not valid YAML{line}: {cause}.") from None
    except ParityError:
        raise
    except Exception as error:  # PyYAML's constructors let KeyError, ValueError and others through
        raise ParityError(f"{path} is not a config that OmegaConf reads: {first_line(error)}.") from None


def resolve(node: Any, name: str | int) -> Any:
    """Return one item of an OmegaConf list or table, with its interpolation resolved."""
    try:
        with bounded_interpolation(MAX_INTERPOLATIONS), warnings.catch_warnings(action="ignore"):
            return node[name]
    except MissingMandatoryValue:
        raise Unfilled("'???', which the launcher must fill in (give it with --set)") from None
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
            # A long scalar counts for more, as do the slow parts of one: interpolations, and base-60 digits (1:2:3).
            size = 1 + len(event.value) // 1000 + event.value.count("${") + event.value.count(":")
            anchors[event.anchor] = size, 0
        total += size
        heights[-1] = max(heights[-1], height)
        if total > MAX_VALUES:
            raise ParityError(f"{path} holds more than the limit of {MAX_VALUES:,} values, with its aliases expanded.")
        if len(open_nodes) + height > MAX_DEPTH:
            raise ParityError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")
    return total


@contextmanager
def bounded_interpolation(limit: int) -> Iterator[None]:
    """OmegaConf caches nothing and has no limit, so thirty lines like `b: ${a}${a}` would never finish."""
    unbounded = Container.resolve_parse_tree
    steps, excess = 0, None

    def bounded(*args: Any, **kwargs: Any) -> Any:
        nonlocal steps, excess
        steps += 1
        if steps > limit:
            excess = f"it takes more than the limit of {limit:,} interpolations"
        value = None if excess else unbounded(*args, **kwargs)
        if isinstance(value, str) and len(value) > MAX_TEXT_BYTES:
            excess = f"it expands to more than the limit of {MAX_TEXT_BYTES >> 20} MiB"
        if excess:
            raise OmegaConfBaseException(excess)
        return value

    Container.resolve_parse_tree = bounded  # type: ignore[method-assign]
    try:
        yield
    finally:
        Container.resolve_parse_tree = unbounded  # type: ignore[method-assign]
    if excess:  # a merge, or oc.select, swallowed the error and went on with another value
        raise OmegaConfBaseException(excess)
