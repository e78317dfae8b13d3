"""Upstream's answers, in the two forms that users keep: a recording, and a counterexample."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from parity_harness.case import Case, Expectation, Observation
from parity_harness.interface import Interface
from parity_harness.origin import Origin
from parity_harness.rules import Rules


@dataclass(frozen=True)
class Answer:
    """`native` is upstream in the case's own dtype, where that matters. `keeps` are the invariances that it kept."""

    case: Case
    expectation: Expectation
    native: Observation | None = None
    keeps: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recording:
    """`narrows` tells whether upstream itself does float32 arithmetic on float64 inputs."""

    origin: Origin
    interface: Interface
    seeds: int
    dtypes: tuple[str, ...]
    hashes: dict[str, str]
    versions: dict[str, str]
    narrows: bool
    answers: tuple[Answer, ...] = ()


@dataclass(frozen=True)
class Counterexample:
    """A case that fails `check` (accuracy, or an invariance) on a fresh adapter, after `repeats` rounds of `before`."""

    origin: Origin
    interface: Interface
    rules: Rules
    answer: Answer
    check: str = ""
    before: tuple[Case, ...] = ()
    repeats: int = 1
    narrows: bool = False
    adapter: str = ""
    adapter_root: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    as_trainer: tuple[str, ...] | None = None
